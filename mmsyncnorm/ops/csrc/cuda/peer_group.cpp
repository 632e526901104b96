#include "peer_group.h"

namespace mmsyncnorm::cuda {

PeerGroup::PeerGroup(const Device& device, const Module& module, int rank, int ranks,
                     double timeout_seconds, PeerReport* report)
    : device_(device), kernel_(module.peer_sum) {
  if (ranks > kMostPeers)
    throw std::runtime_error("Peer memory serves at most " + std::to_string(kMostPeers) +
                             " ranks.");
  sum_.report = report, sum_.rank = rank, sum_.ranks = ranks;
  sum_.timeout_nanoseconds = Index(fmin(timeout_seconds, 1e9) * 1e9);
  const Driver& driver = device.driver();
  const ContextGuard guard(driver, device.context());
  void* own;
  driver.allocate(&own, sizeof(Mailbox));
  sum_.mailboxes[rank] = static_cast<Mailbox*>(own);
  driver.fill_words(own, 0, sizeof(Mailbox) / 4, nullptr);
  driver.synchronize();
}

// Our last sum ends only when every peer has posted to it, so nobody writes here any more.
PeerGroup::~PeerGroup() {
  const Driver& driver = device_.driver();
  if (driver.push_context.unchecked(device_.context())) return;  // The driver has shut down.
  driver.synchronize.unchecked();
  for (int rank = 0; rank < sum_.ranks; ++rank)
    if (sum_.mailboxes[rank])
      (rank == sum_.rank ? driver.free : driver.unmap_memory).unchecked(sum_.mailboxes[rank]);
  Handle popped;
  driver.pop_context.unchecked(&popped);
}

MemoryTicket PeerGroup::ticket() const {
  const ContextGuard guard(device_.driver(), device_.context());
  MemoryTicket ticket;
  device_.driver().share_memory(&ticket, sum_.mailboxes[sum_.rank]);
  return ticket;
}

void PeerGroup::connect(const MemoryTicket* tickets) {
  constexpr unsigned kEnablePeerAccess = 1;
  const ContextGuard guard(device_.driver(), device_.context());
  for (int rank = 0; rank < sum_.ranks; ++rank) {
    if (rank == sum_.rank) continue;
    void* mailbox;
    device_.driver().map_memory(&mailbox, tickets[rank], kEnablePeerAccess);
    sum_.mailboxes[rank] = static_cast<Mailbox*>(mailbox);
  }
}

void PeerGroup::sum(Index tag, double* message, Index size, Handle stream) const {
  if (size > kLetterSize) throw std::runtime_error("The message is too long for peer memory.");
  PeerSum sum = sum_;
  sum.tag = tag, sum.message = message, sum.size = int(size);
  void* arguments[] = {&sum};
  const ContextGuard guard(device_.driver(), device_.context());
  device_.driver().launch(kernel_, 1, 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
}

}  // namespace mmsyncnorm::cuda
