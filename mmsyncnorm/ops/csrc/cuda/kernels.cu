// The four passes on a GPU. The VARIANT_* macros choose the type, pack width and layout.
#include "reduce.cuh"

namespace mmsyncnorm::cuda {

// One thread works out each statistic's terms, and the threads of its column copy them.
template <class Compute>
INLINE void share_terms(const Walk& walk, Terms<float> (&mine)[kLanes], Compute compute) {
  __shared__ Terms<float> shared[kThreads];
  shared[threadIdx.x] = walk.has_stat ? compute() : Terms<float>{};
  __syncthreads();
  for_each_lane([&](int lane) { mine[lane] = shared[walk.column * kLanes + lane]; });
  __syncthreads();
}

INLINE void moments_pass(const Call& call, const Grid& grid, const Walk& walk) {
  Moments mine[kLanes] = {};
  walk.for_each_batch([&](const Batch& batch) {
    Pack x[kUnroll];
    batch.load(call.input, x);
    Moments fresh[kLanes];
    for_each_lane([&](int lane) {
      if (mine[lane].count == 0) mine[lane].pivot = x[0][lane];
      fresh[lane] = {};
    });
    batch.for_each_pack([&](int u) {
      for_each_element([&](int element, int lane) {
        const float centred = x[u][element] - mine[lane].pivot;
        fresh[lane].sum += centred, fresh[lane].squares += centred * centred;
      });
    });
    const float count = mine[0].count + float(batch.size * (kWidth / kLanes));
    for_each_lane([&](int lane) {
      mine[lane].sum += fresh[lane].sum, mine[lane].squares += fresh[lane].squares;
      mine[lane].count = count;
      mine[lane].recentre();
    });
  });
  finish<Forward>(call, grid, walk, mine);
}

INLINE void normalize_pass(const Call& call, const Walk& walk) {
  Terms<float> terms[kLanes];
  share_terms(walk, terms, [&] { return Forward::map_terms(call, walk.stat, walk.split == 0); });
  with_activation(call, [&](auto rule) {
    walk.for_each_batch([&](const Batch& batch) {
      Pack x[kUnroll], residual[kUnroll];
      batch.load(call.input, x);
      if (call.residual) batch.load(call.residual, residual);
      batch.for_each_pack([&](int u) {
        Pack y;
        for_each_element([&](int element, int lane) {
          float z = rule.before_activation(terms[lane], x[u][element]);
          if (call.residual) z += residual[u][element];
          y.set(element, rule.activated(z));
        });
        store(call.result, batch.at[u], y);
      });
    });
  });
  if (walk.split != 0 || !walk.has_stat || !tracks_in_passing(call)) return;
  if (Forward::tracks(call)) Forward::update_running(call, walk.stat);
  if (walk.stat == 0 && call.batches) ++*call.batches;
}

INLINE void gate_residual(const Call& call, const Batch& batch, Pack (&dy)[kUnroll]) {
  Pack y[kUnroll];
  batch.load(call.output, y);
  batch.for_each_pack([&](int u) {
    Pack gated;
    for_each_element([&](int element, int) {
      gated.set(element, gate_by_output(call.activation, call.activation_param, y[u][element],
                                        dy[u][element]));
    });
    store(call.grad_residual, batch.at[u], gated);
    dy[u] = gated;
  });
}

INLINE void grad_sums_pass(const Call& call, const Grid& grid, const Walk& walk) {
  Terms<float> terms[kLanes];
  share_terms(walk, terms, [&] { return Backward::reduce_terms(call, walk.stat); });
  Products mine[kLanes] = {};
  const auto sum = [&](auto rule, auto prepare) {
    walk.for_each_batch([&](const Batch& batch) {
      Pack saved[kUnroll], dy[kUnroll];
      batch.load(call.input, saved);
      batch.load(call.grad_output, dy);
      prepare(batch, dy);
      Products fresh[kLanes] = {};
      batch.for_each_pack([&](int u) {
        for_each_element([&](int element, int lane) {
          fresh[lane].add(rule.gradient(terms[lane], saved[u][element], dy[u][element]));
        });
      });
      for_each_lane([&](int lane) { mine[lane].add(fresh[lane]); });
    });
  };
  if (call.grad_residual)
    sum(FromInput<Activation::none>{0.f},
        [&](const Batch& batch, Pack(&dy)[kUnroll]) { gate_residual(call, batch, dy); });
  else
    with_backward_rule(call, [&](auto rule) { sum(rule, [](const Batch&, Pack(&)[kUnroll]) {}); });
  finish<Backward>(call, grid, walk, mine);
}

INLINE void grad_input_pass(const Call& call, const Walk& walk) {
  Terms<float> terms[kLanes];
  share_terms(walk, terms, [&] { return Backward::map_terms(call, walk.stat, false); });
  with_backward_rule(call, [&](auto rule) {
    walk.for_each_batch([&](const Batch& batch) {
      Pack saved[kUnroll], dy[kUnroll];
      batch.load(call.input, saved);
      batch.load(call.grad_residual ? call.grad_residual : call.grad_output, dy);
      batch.for_each_pack([&](int u) {
        Pack dx;
        for_each_element([&](int element, int lane) {
          const auto gradient = rule.gradient(terms[lane], saved[u][element], dy[u][element]);
          dx.set(element, input_gradient(call.batch_statistics, terms[lane], gradient));
        });
        store(call.result, batch.at[u], dx);
      });
    });
  });
}

INLINE Walk ascending(const Call& call, const Grid& grid) { return {call.shape, grid, blockIdx.x}; }

// A map starts where the reduction ended, which is still in the L2 cache.
INLINE Walk descending(const Call& call, const Grid& grid) {
  return {call.shape, grid, gridDim.x - 1 - blockIdx.x};
}

#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) name(const Call call, const Grid grid)

KERNEL(moments) { moments_pass(call, grid, ascending(call, grid)); }
KERNEL(add_moments) { add_partials<Forward>(call, grid); }
KERNEL(normalize) { normalize_pass(call, descending(call, grid)); }
KERNEL(grad_sums) { grad_sums_pass(call, grid, ascending(call, grid)); }
KERNEL(add_grad_sums) { add_partials<Backward>(call, grid); }
KERNEL(grad_input) { grad_input_pass(call, descending(call, grid)); }

// Without splits, each thread reads back only what it wrote itself, so no fence is needed.
KERNEL(whole_forward) {
  const Walk walk = ascending(call, grid);
  moments_pass(call, grid, walk);
  normalize_pass(call, walk);
}

KERNEL(whole_backward) {
  const Walk walk = ascending(call, grid);
  grad_sums_pass(call, grid, walk);
  grad_input_pass(call, walk);
}

// One block, so that every thread has read the batch counter before it moves.
KERNEL(update_running) {
  if (Forward::tracks(call))
    for (Index channel = threadIdx.x; channel < call.shape.channels; channel += kThreads)
      Forward::update_running(call, channel);
  __syncthreads();
  if (threadIdx.x == 0 && call.batches) ++*call.batches;
}

KERNEL(add_groups) {
  const Index channel = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (channel < call.shape.channels) Backward::store_parameter_gradients(call, channel);
}

}  // namespace mmsyncnorm::cuda
