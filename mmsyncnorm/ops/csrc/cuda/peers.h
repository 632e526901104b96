// A sum over the GPUs of one machine, through each other's memory. Shared by launcher and kernel.
#pragma once
#include "../call.h"

namespace mmsyncnorm::cuda {

constexpr int kMostPeers = 16;
constexpr int kLetterSize = 2 * 2048 + 2;  // CAPACITY of exchange/all_reduce.py.

// The numbering is shared with exchange/peer_memory.py.
enum class PeerStatus : int { fine, mismatch, timed_out };

struct Letter {
  Index round, tag;
  double values[kLetterSize];
};

// A rank's own memory, zero at first. Each sender writes to its two letters in turn. To reuse one
// it must have finished the round between, which the receiver has then entered.
struct Mailbox {
  Index round;  // Kept here and not by the host, so that a CUDA graph can be replayed.
  Index has_failed;
  Letter letters[2][kMostPeers];
};

// In pinned memory, where the host can read it without waiting.
struct PeerReport {
  Index status, rank, tag;
};

struct PeerSum {
  Mailbox* mailboxes[kMostPeers];
  PeerReport* report;
  int rank, ranks;
  Index timeout_nanoseconds;

  Index tag;
  double* message;
  int size;
};

}  // namespace mmsyncnorm::cuda
