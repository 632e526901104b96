// NCCL's collectives.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <thread>
#include <vector>

#include "communicator.h"
#include "work.h"

using namespace virtual_card;

namespace {

// Returns `visit(element, total)`, with an element of the type and one that adds such elements.
template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8:
      return visit(int8_t(), long());
    case ncclUint8:
      return visit(uint8_t(), long());
    case ncclInt32:
      return visit(int32_t(), long());
    case ncclInt64:
      return visit(int64_t(), long());
    case ncclFloat16:
      return visit(__half(), float());
    case ncclBfloat16:
      return visit(__nv_bfloat16(), float());
    case ncclFloat32:
      return visit(float(), float());
    default:
      return visit(double(), double());
  }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto element, auto) { return sizeof element; });
}

template <class Total>
Total combine(ncclRedOp_t operation, Total a, Total b) {
  if (operation == ncclMax) return std::max(a, b);
  if (operation == ncclMin) return std::min(a, b);
  return operation == ncclProd ? a * b : a + b;
}

template <class Element, class Total>
void reduce_slots(const ncclComm& comm, ncclRedOp_t operation, Element* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const auto of = [&](int rank) -> Total {
      return reinterpret_cast<const Element*>(comm.board->slots[rank])[i];
    };
    Total total = of(0);
    for (int rank = 1; rank < comm.size; ++rank) total = combine(operation, total, of(rank));
    to[i] = operation == ncclAvg ? total / comm.size : total;
  }
}

// A rank that wants no result gives no `to`.
void reduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
            ncclComm_t comm) {
  const Collective collective{Collective::kReduce, bytes_of(count, type), type, operation};
  comm->exchange(collective, from, [&](size_t start, size_t bytes) {
    if (!to) return;
    with_type(type, [&]<class Element, class Total>(Element, Total) {
      reduce_slots<Element, Total>(*comm, operation,
                                   static_cast<Element*>(to) + start / sizeof(Element),
                                   bytes / sizeof(Element));
    });
  });
}

// DataParallel calls for all ranks from one thread, in a group. They then run side by side.
thread_local std::vector<Work> grouped;

ncclResult_t submit(ncclComm_t comm, cudaStream_t stream, Work work) {
  if (!comm->is_in_one_process) return enqueue(stream, work) ? ncclUnhandledCudaError : ncclSuccess;
  grouped.push_back(work);
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  std::vector<std::thread> threads(grouped.begin(), grouped.end());
  for (std::thread& thread : threads) thread.join();
  grouped.clear();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, [=] { reduce(from, to, count, type, operation, comm); });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclAllReduce(from, comm->rank == root ? to : nullptr, count, type, operation, comm,
                       stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  for (int rank = 0; rank < comm->size; ++rank) {
    const char* share = static_cast<const char*>(from) + rank * bytes_of(count, type);
    if (const auto error = ncclReduce(share, to, count, type, operation, rank, comm, stream))
      return error;
  }
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit(comm, stream, [=] { comm->gather(from, to, bytes_of(count, type)); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const Collective collective{Collective::kBroadcast, bytes_of(count, type)};
  return submit(comm, stream, [=] {
    comm->exchange(collective, comm->rank == root ? from : nullptr,
                   [&](size_t start, size_t bytes) {
                     std::memcpy(static_cast<char*>(to) + start, comm->board->slots[root], bytes);
                   });
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
}
