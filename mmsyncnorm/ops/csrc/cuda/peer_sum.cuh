// One block posts a message to every rank's mailbox, waits for theirs, and adds them in rank order.
#pragma once
#include "grid.h"
#include "hardware.cuh"
#include "peers.h"

namespace mmsyncnorm::cuda {

INLINE void post(const PeerSum& sum, Index round) {
  for (int i = threadIdx.x; i < sum.size; i += kThreads) {
    const double value = sum.message[i];
    for (int rank = 0; rank < sum.ranks; ++rank)
      sum.mailboxes[rank]->letters[round % 2][sum.rank].values[i] = value;
  }
  __threadfence_system();
  __syncthreads();
  if (int(threadIdx.x) < sum.ranks) {
    volatile Letter& letter = sum.mailboxes[threadIdx.x]->letters[round % 2][sum.rank];
    letter.tag = sum.tag;
    __threadfence_system();
    letter.round = round;
  }
  __syncthreads();  // A thread that waits for one rank must not hold up the letter to another.
}

INLINE PeerStatus await(const PeerSum& sum, const volatile Letter& letter, Index round) {
  const Index deadline = nanoseconds() + sum.timeout_nanoseconds;
  for (; letter.round != round; pause())
    if (nanoseconds() > deadline && letter.round != round) return PeerStatus::timed_out;
  __threadfence_system();
  return letter.tag == sum.tag ? PeerStatus::fine : PeerStatus::mismatch;
}

// After a failure this sum and all later ones give NaN, which no running buffer takes in.
INLINE void add_peers(const PeerSum& sum) {
  Mailbox& own = *sum.mailboxes[sum.rank];
  const Index round = own.round + 1;
  const volatile Letter* letters = own.letters[round % 2];
  bool is_fine = !own.has_failed;
  if (is_fine) {
    post(sum, round);
    const int thread = threadIdx.x;
    const PeerStatus status =
        thread < sum.ranks ? await(sum, letters[thread], round) : PeerStatus::fine;
    is_fine = __syncthreads_and(status == PeerStatus::fine);
    // The first thread that saw a fault reports it.
    for (int rank = 0; !is_fine && __syncthreads_and(thread >= rank || status == PeerStatus::fine);
         ++rank) {
      if (thread != rank || status == PeerStatus::fine) continue;
      volatile PeerReport& report = *sum.report;
      report.rank = rank;
      report.tag = sum.tag;
      __threadfence_system();
      report.status = Index(status);
    }
    if (thread == 0) own.round = round, own.has_failed = !is_fine;
  }
  for (int i = threadIdx.x; i < sum.size; i += kThreads) {
    double total = is_fine ? letters[0].values[i] : float_of(0x7fc00000);
    for (int rank = 1; is_fine && rank < sum.ranks; ++rank) total += letters[rank].values[i];
    sum.message[i] = total;
  }
}

}  // namespace mmsyncnorm::cuda
