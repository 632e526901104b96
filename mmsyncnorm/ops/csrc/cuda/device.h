// Runs a call on one GPU.
#pragma once
#include <map>
#include <tuple>

#include "driver.h"
#include "plan.h"

namespace mmsyncnorm::cuda {

struct Work {
  bool backward;
  Variant variant;
  Plan plan;
  // Doubles of scratch memory, in this order. A call that has sums of its own needs none here.
  Index partials_size, sums_size, pooled_size;

  Index scratch_size() const { return partials_size + sums_size + pooled_size; }
};

struct Module {
  struct Direction {
    Handle passes, add_partials, pool_channels;
  } forward, backward;
  Handle clear_partials, update_running, add_groups, peer_sum;
};

class Device {
 public:
  Device(const char* driver_path, int ordinal);

  // The caller serialises these two. Modules stay loaded, and their addresses stay valid.
  const Module* find(const Variant& variant) const;
  const Module* load(const Variant& variant, const void* image);

  Work prepare(const Call& call, bool backward) const;
  // `scratch` has `work.scratch_size()` doubles, whose contents do not matter.
  void run(Call call, const Work& work, const Module& module, double* scratch, Handle stream) const;

  const Driver& driver() const { return driver_; }
  Handle context() const { return context_; }

 private:
  Driver driver_;
  Handle context_;
  Properties properties_;
  std::map<std::tuple<Dtype, int, Layout, int>, Module> modules_;
};

}  // namespace mmsyncnorm::cuda
