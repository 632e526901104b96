// Adds sums over the processes of one machine, through memory that they share.
#pragma once
#include <functional>

#include "call.h"

namespace mmsyncnorm::shared_sum {

struct Group {
  void* memory;  // memory_size(ranks) bytes, zero at first.
  int rank, ranks;
  int file;  // Each living rank holds a lock on the byte at its number.
  double timeout_seconds;
};

// The numbering is shared with exchange/shared_memory.py.
enum class Status : int { done, mismatch, died, timed_out };

struct Outcome {
  Status status;
  int rank;  // The one that died, or was waited for.
};

Index memory_size(int ranks);

// Adds in the order of the ranks, so that all get the same bits. Every rank sees a mismatch of tag
// or size. `while_waiting` runs now and then in a long wait, and may throw.
Outcome sum(const Group& group, Index tag, double* sums, Index size,
            const std::function<void()>& while_waiting);

}  // namespace mmsyncnorm::shared_sum
