// What the files of the CUDA runtime share. Capture follows the rules of the programming guide's
// "Stream Capture": a call that they forbid fails, and invalidates the capture.
#pragma once
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "work.h"

namespace virtual_card {

// How many pieces of each stream's work come before some point of a capture.
using Progress = std::map<cudaStream_t, long>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  std::map<cudaStream_t, Progress> streams;
  std::vector<Work> work;
  bool is_invalidated = false, has_ended = false;
};

}  // namespace virtual_card

// CUDA's handles point to these.
struct CUstream_st {
  int device, priority;
  std::shared_ptr<virtual_card::Capture> capture;
};
struct CUevent_st {
  std::shared_ptr<virtual_card::Capture> capture;
  virtual_card::Progress progress;
  bool was_recorded = false;
  std::chrono::steady_clock::time_point time;
};

namespace virtual_card {

// These are never destroyed, since torch's threads and destructors call in until the very end.
inline auto& state_mutex = *new std::recursive_mutex;
inline auto& captures = *new std::set<std::shared_ptr<Capture>>;

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

inline int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

inline size_t memory_bytes() { return size_t(setting("VIRTUAL_CARD_MIB", 16384)) << 20; }

inline cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

inline cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.is_invalidated = true;
  return fail(error);
}

inline bool is_default(cudaStream_t stream) { return stream <= cudaStreamPerThread; }

inline Capture* capture_of(cudaStream_t stream) {
  return is_default(stream) ? nullptr : stream->capture.get();
}

inline Capture* capture_of(cudaEvent_t event) {
  return event->capture && !event->capture->has_ended ? event->capture.get() : nullptr;
}

// For the calls that the page of cudaThreadExchangeStreamCaptureMode calls potentially unsafe.
inline cudaError_t check_unsafe_call() {
  const std::lock_guard lock(state_mutex);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (const auto& capture : captures) {
    const bool is_ours = capture->thread == std::this_thread::get_id();
    const bool both_global =
        capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (is_ours ? capture->mode != cudaStreamCaptureModeRelaxed : both_global)
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

}  // namespace virtual_card
