// The runtime's graphs. A graph is the captured work, in the order in which it was enqueued.
#include <utility>

#include "runtime.h"

using namespace virtual_card;

struct CUgraph_st {
  std::vector<Work> work;
};
struct CUgraphExec_st {
  std::vector<Work> work;
};

namespace {

bool origin_has_waited_for_all(Capture& capture) {
  Progress& of_origin = capture.streams[capture.origin];
  for (auto& [stream, progress] : capture.streams)
    if (of_origin[stream] < progress[stream]) return false;
  return true;
}

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  if (capture->is_invalidated) return cudaStreamCaptureStatusInvalidated;
  return cudaStreamCaptureStatusActive;
}

}  // namespace

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cudaThreadExchangeStreamCaptureMode(mode);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id;
  const std::lock_guard lock(state_mutex);
  if (is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  stream->capture.reset(new Capture{.id = ++last_id,
                                    .mode = mode,
                                    .thread = std::this_thread::get_id(),
                                    .origin = stream,
                                    .streams = {{stream, {}}}});
  captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  const std::lock_guard lock(state_mutex);
  const Capture* capture = capture_of(stream);
  *status = status_of(capture);
  if (id && capture) *id = capture->id;
  if (graph) *graph = cudaGraph_t(capture);  // torch only compares it, and passes it on.
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(state_mutex);
  *graph = nullptr;
  if (!capture_of(stream)) return fail(cudaErrorIllegalState);
  const std::shared_ptr<Capture> capture = stream->capture;
  if (capture->origin != stream) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  const bool is_ours = capture->thread == std::this_thread::get_id();
  if (!is_ours && capture->mode != cudaStreamCaptureModeRelaxed)
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread);

  for (auto& [member, progress] : capture->streams) member->capture = nullptr;
  capture->has_ended = true;
  captures.erase(capture);
  if (capture->is_invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  if (!origin_has_waited_for_all(*capture)) return fail(cudaErrorStreamCaptureUnjoined);
  *graph = new CUgraph_st{std::move(capture->work)};
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return cudaError_t(enqueue(stream, [executable] {
    for (const Work& work : executable->work) work();
  }));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// What a graph retains is never let go.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t, unsigned,
                                 unsigned) {
  *object = cudaUserObject_t(pointer);
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
}
