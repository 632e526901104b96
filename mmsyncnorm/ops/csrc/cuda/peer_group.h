// One rank's mailbox, and its mappings of the other ranks'.
#pragma once
#include "device.h"
#include "peers.h"

namespace mmsyncnorm::cuda {

// The driver takes the memory back when a process ends, however it ends.
class PeerGroup {
 public:
  PeerGroup(const Device& device, const Module& module, int rank, int ranks, double timeout_seconds,
            PeerReport* report);
  PeerGroup(const PeerGroup&) = delete;
  ~PeerGroup();

  MemoryTicket ticket() const;
  // Takes every rank's ticket, in order.
  void connect(const MemoryTicket* tickets);
  int ranks() const { return sum_.ranks; }

  // In place. Sums must run one after another.
  void sum(Index tag, double* message, Index size, Handle stream) const;

 private:
  const Device& device_;
  Handle kernel_;
  PeerSum sum_{};
};

}  // namespace mmsyncnorm::cuda
