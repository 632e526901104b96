// NCCL's ranks on one machine, which meet in shared memory. A collective blocks its caller.
#pragma once
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace virtual_card {

constexpr int kMostRanks = 8;
constexpr size_t kSlotBytes = 1 << 20;

// All ranks must agree on this. NCCL leaves undefined what happens otherwise, and here it aborts.
struct Collective {
  enum Kind { kGather, kBroadcast, kReduce } kind;
  size_t bytes;
  int type = 0, operation = 0;

  bool operator==(const Collective&) const = default;
};

struct Board {
  std::atomic<long> arrivals;
  Collective announced[kMostRanks];
  alignas(64) char slots[kMostRanks][kSlotBytes];
};

}  // namespace virtual_card

// NCCL's handle points to this.
struct ncclComm {
  int size, rank;
  virtual_card::Board* board;
  bool is_in_one_process = false;
  long barriers = 0;
  std::atomic<bool> is_aborted = false;

  void barrier() {
    const long all = ++barriers * size;
    ++board->arrivals;
    while (board->arrivals < all && !is_aborted) usleep(50);
  }

  // Calls `take(start, bytes)` each time that the slots hold a further piece of every rank's data.
  template <class Take>
  void exchange(const virtual_card::Collective& collective, const void* data, Take take) {
    for (size_t start = 0; start < collective.bytes; start += virtual_card::kSlotBytes) {
      const size_t bytes = std::min(virtual_card::kSlotBytes, collective.bytes - start);
      if (data) std::memcpy(board->slots[rank], static_cast<const char*>(data) + start, bytes);
      board->announced[rank] = collective;
      barrier();
      if (!is_aborted && std::count(board->announced, board->announced + size, collective) < size) {
        fprintf(stderr, "virtual card: ranks are in different collectives.\n");
        abort();
      }
      take(start, bytes);
      barrier();
    }
  }

  void gather(const void* from, void* to, size_t bytes_each) {
    exchange({virtual_card::Collective::kGather, bytes_each}, from,
             [&](size_t start, size_t bytes) {
               for (int peer = 0; peer < size; ++peer)
                 std::memcpy(static_cast<char*>(to) + peer * bytes_each + start, board->slots[peer],
                             bytes);
             });
  }
};
