// Makes, splits and ends NCCL's communicators.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include <random>
#include <utility>
#include <vector>

#include "communicator.h"

using namespace virtual_card;

namespace {

ncclResult_t join(ncclComm_t* comm, const std::string& name, int size, int rank) {
  if (size > kMostRanks) return ncclInvalidArgument;
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof(Board))) return ncclSystemError;
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *comm = new ncclComm{name, size, rank, static_cast<Board*>(board)};
  (*comm)->barrier();
  shm_unlink(name.c_str());
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/virtual-card-%d-%u", getpid(),
           std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int*) {
  Board* board = new Board();
  for (int rank = 0; rank < size; ++rank) comms[rank] = new ncclComm{"", size, rank, board};
  return ncclSuccess;
}

// Ranks of one colour form a communicator, in the order of their keys.
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t*) {
  struct Request {
    int colour, key;
  } own{colour, key};
  std::vector<Request> all(comm->size);
  comm->gather(&own, all.data(), sizeof own);
  ++comm->splits;
  *part = nullptr;
  if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (all[peer].colour != colour) continue;
    ++size;
    if (std::pair(all[peer].key, peer) < std::pair(key, comm->rank)) ++rank;
  }
  const auto name = comm->name + '-' + std::to_string(comm->splits) + '-' + std::to_string(colour);
  return join(part, name, size, rank);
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
