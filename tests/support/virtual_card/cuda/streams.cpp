// The runtime's streams and events. Outside a capture work runs at once, so no wait takes time.
#include <algorithm>

#include "runtime.h"

using namespace virtual_card;

bool virtual_card::is_capturing(void* stream) {
  const std::lock_guard lock(state_mutex);
  return capture_of(cudaStream_t(stream));
}

int virtual_card::enqueue(void* handle, Work work) {
  const auto stream = cudaStream_t(handle);
  std::unique_lock lock(state_mutex);
  Capture* capture = capture_of(stream);
  if (!capture) {
    lock.unlock();  // A collective waits for other threads.
    work();
    return cudaSuccess;
  }
  if (capture->is_invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  capture->work.push_back(std::move(work));
  ++capture->streams[stream][stream];
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{current_device, priority};
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(state_mutex);
  if (Capture* capture = capture_of(stream))
    return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  if (const cudaError_t error = check_unsafe_call()) return error;
  return cudaError_t(kernel_fault());
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const std::lock_guard lock(state_mutex);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(state_mutex);
  event->capture = capture_of(stream) ? stream->capture : nullptr;
  if (event->capture) event->progress = event->capture->streams[stream];
  event->was_recorded = true;
  event->time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::lock_guard lock(state_mutex);
  if (Capture* capture = capture_of(event)) return invalidate(*capture, cudaErrorCapturedEvent);
  return check_unsafe_call();
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

// A stream joins a capture by waiting for one of its events.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const std::lock_guard lock(state_mutex);
  Capture* of_stream = capture_of(stream);
  Capture* of_event = capture_of(event);
  if (!of_event) {
    const bool waits_for_outside = event->was_recorded && flags != cudaEventWaitExternal;
    if (of_stream && waits_for_outside)
      return invalidate(*of_stream, cudaErrorStreamCaptureIsolation);
    return cudaSuccess;
  }
  if (is_default(stream)) return invalidate(*of_event, cudaErrorStreamCaptureImplicit);
  if (of_stream && of_stream != of_event)
    return invalidate(*of_stream, cudaErrorStreamCaptureMerge);
  stream->capture = event->capture;
  Progress& progress = of_event->streams[stream];
  for (const auto& [other, count] : event->progress)
    progress[other] = std::max(progress[other], count);
  return cudaSuccess;
}
}
