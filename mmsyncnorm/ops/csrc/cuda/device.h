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
  Handle moments, add_moments, normalize, update_running;
  Handle grad_sums, add_grad_sums, grad_input, add_groups;
};

class Device {
 public:
  Device(const char* driver_path, int ordinal);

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
  void launch(Handle kernel, Index blocks, Call call, Grid grid, Handle stream) const;
  void reduce(Handle kernel, Handle add_partials, const Call& call, const Grid& grid,
              Handle stream) const;

  Driver driver_;
  Handle context_;
  Index blocks_to_fill_;
  std::map<Variant, Module> modules_;
};

}  // namespace mmsyncnorm::cuda
