#include "shared_sum.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace mmsyncnorm::shared_sum {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr Index kSlotSize = 16384;  // Longer sums take several rounds.

// A rank writes to its two slots in turn. To reuse one it must have finished the round between,
// which every rank has then entered, and so has finished reading.
struct alignas(64) Slot {
  std::atomic<Index> round;
  Index tag, size;
  alignas(64) double values[kSlotSize];
};
static_assert(std::atomic<Index>::is_always_lock_free);

Slot& slot(const Group& group, int rank, Index round) {
  return static_cast<Slot*>(group.memory)[2 * rank + round % 2];
}

// The kernel drops a process's locks however it ends, and its forked children do not hold them.
bool is_alive(const Group& group, int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return fcntl(group.file, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

// Spins at first, since a peer is usually microseconds away. Then it yields, and then sleeps.
Status wait_for(const Group& group, int rank, Index round, Clock::time_point start,
                const std::function<void()>& while_waiting) {
  const auto has_arrived = [&] {
    return slot(group, rank, round).round.load(std::memory_order_acquire) == round;
  };
  for (auto checked = start; !has_arrived();) {
    const auto now = Clock::now();
    if (now - start < 20us) continue;
    now - start < 5ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    if (now - checked < 50ms) continue;
    checked = now;
    if (!is_alive(group, rank) && !has_arrived()) return Status::died;
    if (now - start > std::chrono::duration<double>(group.timeout_seconds) && !has_arrived())
      return Status::timed_out;
    while_waiting();
  }
  return Status::done;
}

}  // namespace

Index memory_size(int ranks) { return Index(sizeof(Slot)) * 2 * ranks; }

Outcome sum(const Group& group, Index tag, double* sums, Index size,
            const std::function<void()>& while_waiting) {
  Index round = greater(slot(group, group.rank, 0).round, slot(group, group.rank, 1).round);
  for (Index done = 0; done < size; done += kSlotSize) {
    double* part = sums + done;
    const Index length = lesser(kSlotSize, size - done);
    Slot& own = slot(group, group.rank, ++round);
    own.tag = tag, own.size = size;
    std::copy_n(part, length, own.values);
    own.round.store(round, std::memory_order_release);

    bool agree = true;
    const auto start = Clock::now();
    for (int rank = 0; rank < group.ranks; ++rank) {
      const Status status = wait_for(group, rank, round, start, while_waiting);
      if (status != Status::done) return {status, rank};
      agree &= slot(group, rank, round).tag == tag && slot(group, rank, round).size == size;
    }
    if (!agree) return {Status::mismatch, group.rank};

    std::copy_n(slot(group, 0, round).values, length, part);
    for (int rank = 1; rank < group.ranks; ++rank) {
      const double* values = slot(group, rank, round).values;
      for (Index i = 0; i < length; ++i) part[i] += values[i];
    }
  }
  return {Status::done, group.rank};
}

}  // namespace mmsyncnorm::shared_sum
