// Runs a call on one GPU.
#pragma once
#include <math.h>

#include <map>
#include <tuple>

#include "driver.h"
#include "grid.h"

namespace mmsyncnorm::cuda {

// One compilation of kernels.cu.
struct Variant {
  Dtype dtype;
  int width;
  bool interleaved;

  // The widest packs that the call's extents and addresses allow.
  static Variant of(const Call& call);
  bool operator<(const Variant& other) const {
    return std::tie(dtype, width, interleaved) <
           std::tie(other.dtype, other.width, other.interleaved);
  }
};

struct Module {
  struct Direction {
    Handle reduce, add_partials, map, whole;
  } forward, backward;
  Handle update_running, add_groups;
};

class Device {
 public:
  // With `single_kernel`, a local layer whose channels are short runs one kernel each way.
  Device(const char* driver_path, int ordinal, bool single_kernel);

  // Doubles that a call of this shape needs: its message, then its partial sums.
  Index workspace_size(const Shape& shape, Dtype dtype) const;

  // The caller serialises these two. Modules stay loaded, and their addresses stay valid.
  const Module* find(const Variant& variant) const;
  const Module* load(const Variant& variant, const void* image);

  void forward(const Call& call, const Module& module, Handle stream) const;
  void backward(const Call& call, const Module& module, Handle stream) const;

 private:
  Grid plan(const Shape& shape, const Variant& variant) const;
  Grid plan(const Call& call) const;
  bool runs_whole(const Call& call, Grid& grid) const;
  void launch(Handle kernel, Index blocks, Call call, Grid grid, Handle stream) const;
  Grid run_passes(const Module::Direction& kernels, const Call& call, Handle stream) const;

  Driver driver_;
  Handle context_;
  Index multiprocessors_, blocks_to_fill_, cache_bytes_;
  bool single_kernel_;
  std::map<Variant, Module> modules_;
};

}  // namespace mmsyncnorm::cuda
