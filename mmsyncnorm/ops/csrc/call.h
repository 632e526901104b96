// The arguments of the four passes. Includes nothing, so that NVRTC needs no toolkit.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline __attribute__((always_inline))
#endif

namespace mmsyncnorm {

using Index = long long;

// The numbering of these enums is shared with ops/native.py.
enum class Dtype : int { float32, float16, bfloat16 };

// Each direction is a reduction, then a map. Ranks add up their sums between the two.
enum Stages : int { kReduce = 1, kMap = 2, kBoth = 3 };

INLINE constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Memory is [groups, rows, channels, inner], with one statistic for each (group, channel).
// Batch norm has one group and instance norm one per sample. Channels-last has inner = 1.
struct Shape {
  Index groups, rows, channels, inner;
  INLINE Index stats() const { return groups * channels; }
  INLINE Index count() const { return rows * inner; }
  INLINE Index elements() const { return stats() * count(); }
};

// A parameter, buffer or parameter gradient: one value for each channel. Null when absent.
struct Vector {
  void* data;
  Index stride;
  Dtype dtype;
};

struct Call {
  Shape shape;
  Dtype dtype;
  int stages;

  int activation;  // A position in the list of activations.h.
  float activation_param;
  double eps;
  double momentum;        // Negative for the cumulative average.
  bool batch_statistics;  // Otherwise the running ones.
  bool rank_weighted;     // Each rank counts once, whatever its size.
  // Above 1 in group norm, whose maps work from sums pooled over so many adjacent channels.
  Index pooled_channels;

  // [first sums | second sums | weight | count]. Every part adds across ranks.
  double* sums;
  // Unless `tag_at` is 0, a reduction also writes the tag and its square there in the sums.
  Index tag, tag_at;
  // [CoefficientRow, stats], written by normalize and read by the passes after it.
  float* coefficients;
  const void* input;  // x, or with from_output the layer's output.
  void* result;       // y in forward, dx in backward.
  const void* residual;

  // Forward only.
  Vector weight, bias, running_mean, running_var;
  Index* batches;
  bool repeats;  // Repeats an earlier normalize.

  // Backward only.
  const void* grad_output;
  bool from_output;
  // After a residual add the activation's derivative comes from `output` or, without that, from its
  // input, made again with `residual`. grad_sums stores the gated gradient, which is the
  // residual's, and grad_input reads it back.
  const void* output;
  void* grad_residual;
  Vector grad_weight, grad_bias;
  // A lone map with running statistics, which reads only `output` and dy. It stores dx and, unless
  // that is null, `grad_residual`.
  bool is_frozen;
};

}  // namespace mmsyncnorm
