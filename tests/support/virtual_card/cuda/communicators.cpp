// Makes, splits and ends NCCL's communicators.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include <utility>
#include <vector>

#include "communicator.h"

using namespace virtual_card;

namespace {

// A board is an anonymous file, so a killed rank leaves nothing behind. Others open it by this
// path.
ncclUniqueId new_board() {
  ncclUniqueId id{};
  const int file = memfd_create("virtual card", MFD_CLOEXEC);
  if (!ftruncate(file, sizeof(Board)))
    snprintf(id.internal, sizeof id.internal, "/proc/%d/fd/%d", getpid(), file);
  return id;
}

ncclResult_t join(ncclComm_t* comm, const ncclUniqueId& id, int size, int rank) {
  if (size > kMostRanks) return ncclInvalidArgument;
  const int file = open(id.internal, O_RDWR);
  if (file < 0) return ncclSystemError;
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *comm = new ncclComm{size, rank, static_cast<Board*>(board)};
  (*comm)->barrier();
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = new_board();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, id, size, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int*) {
  Board* board = new Board();
  for (int rank = 0; rank < size; ++rank)
    comms[rank] = new ncclComm{size, rank, board, /*is_in_one_process=*/true};
  return ncclSuccess;
}

// Ranks of one colour form a communicator, in the order of their keys, on the last one's board.
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t*) {
  struct Request {
    int colour, key;
    ncclUniqueId board;
  } own{colour, key, new_board()};
  std::vector<Request> all(comm->size);
  comm->gather(&own, all.data(), sizeof own);
  *part = nullptr;
  if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0, last = 0;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (all[peer].colour != colour) continue;
    ++size;
    last = peer;
    if (std::pair(all[peer].key, peer) < std::pair(key, comm->rank)) ++rank;
  }
  return join(part, all[last].board, size, rank);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t, void* memory, size_t, void** handle) {
  *handle = memory;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
}
