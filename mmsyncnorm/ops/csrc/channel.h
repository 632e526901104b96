// The maths of one statistic, between a reduction and a map. Shared by the CPU and CUDA kernels.
#pragma once
#include "element.h"
#include "scalar.h"

namespace mmsyncnorm {

// ops/reference.py fills the same rows, and says what each holds.
enum CoefficientRow {
  kMean,
  kScale,
  kShift,
  kInvstd,
  kOffset,
  kBias,
  kInverseWeight,
  kAmplification
};

struct Sums {
  double first, second;
  INLINE void add(const Sums& other) { first += other.first, second += other.second; }
};

INLINE float& coefficient(const Call& call, CoefficientRow row, Index stat) {
  return call.coefficients[row * call.shape.stats() + stat];
}

INLINE Index channel_of(const Call& call, Index stat) {
  return call.shape.groups == 1 ? stat : unsigned(stat) % unsigned(call.shape.channels);
}

INLINE void store_header(const Call& call) {
  const Index count = call.shape.count();
  double* header = call.sums + 2 * call.shape.stats();
  header[0] = double(call.rank_weighted ? lesser(count, 1) : count);
  header[1] = double(count);
  if (call.tag_at == 0) return;
  call.sums[call.tag_at] = double(call.tag);
  call.sums[call.tag_at + 1] = double(call.tag * call.tag);
}

// With both stages in one call nothing was exchanged, and the header may not be written yet.
INLINE double total_weight(const Call& call) {
  return call.stages == kBoth ? double(call.shape.count()) : call.sums[2 * call.shape.stats()];
}
INLINE double total_count(const Call& call) {
  return call.stages == kBoth ? total_weight(call) : call.sums[2 * call.shape.stats() + 1];
}

INLINE Sums load_sums(const Call& call, Index stat) {
  return {call.sums[stat], call.sums[call.shape.stats() + stat]};
}

// What a map on its own works from.
INLINE Sums given_sums(const Call& call, Index stat) {
  return call.sums ? load_sums(call, stat) : Sums{};
}

// A call with both stages may have nowhere to store them.
INLINE void store_sums(const Call& call, Index stat, const Sums& sums) {
  if (!call.sums) return;
  call.sums[stat] = sums.first;
  call.sums[call.shape.stats() + stat] = sums.second;
}

// Group norm's maps work from this in place of a statistic's own sums. It is the same for the
// `pooled_channels` statistics from `first` on. The parameters' gradients need the sums as they
// are.
template <class Direction>
INLINE Sums pooled_sums(const Call& call, Index first) {
  Sums total{0, 0};
  for (Index stat = first; stat < first + call.pooled_channels; ++stat) {
    const Sums sums = load_sums(call, stat);
    const double factor = Direction::pooling_factor(call, stat);
    total.add({sums.first * factor, sums.second * factor});
  }
  return {total.first / double(call.pooled_channels), total.second / double(call.pooled_channels)};
}

struct Statistic {
  double mean, variance;
};

INLINE Statistic batch_statistic(const Call& call, const Sums& sums) {
  const double weight = total_weight(call);
  if (weight == 0) return {0, 0};
  const double mean = sums.first / weight;
  const double variance = sums.second / weight - mean * mean;
  // An infinite variance would scale every value to zero and hide the overflow.
  if (!is_finite(float(variance))) return {mean, double(float_of(0x7fc00000))};
  return {mean, variance < 0 ? 0 : variance};
}

struct Forward {
  static INLINE Terms<float> reduce_terms(const Call&, Index) { return {}; }
  static INLINE double pooling_factor(const Call&, Index) { return 1; }

  static INLINE Sums shareable(const Call& call, Index, const Sums& sums) {
    if (!call.rank_weighted) return sums;
    const double count = double(greater(call.shape.count(), 1));
    return {sums.first / count, sums.second / count};
  }

  static INLINE void store(const Call& call, Index stat, const Sums& sums) {
    store_sums(call, stat, sums);
  }

  // The part of the terms that the channels of a pooled group have in common.
  struct Common {
    float mean, invstd, offset, variance;
  };

  static INLINE Common common(const Call& call, const Statistic& statistic) {
    const float mean = float(statistic.mean),
                invstd = 1 / sqrtf(float(statistic.variance + call.eps));
    // What rounding the mean to float32 loses goes into the shift.
    return {mean, invstd, float(statistic.mean - mean) * invstd, float(statistic.variance)};
  }
  static INLINE Common common(const Call& call, const Sums& sums) {
    return common(call, batch_statistic(call, sums));
  }

  // Several blocks may need one statistic's terms. Its one `owner` also fills the coefficients.
  static INLINE Terms<float> map_terms(const Call& call, Index stat, const Sums& sums, bool owner) {
    if (call.repeats)
      return {coefficient(call, kMean, stat), coefficient(call, kScale, stat),
              coefficient(call, kShift, stat), 0, 0};
    const Index channel = channel_of(call, stat);
    const Statistic statistic = call.batch_statistics ? batch_statistic(call, sums)
                                                      : Statistic{read(call.running_mean, channel),
                                                                  read(call.running_var, channel)};
    return terms_from(call, stat, channel, common(call, statistic), owner);
  }

  static INLINE Terms<float> terms_from(const Call& call, Index stat, Index channel,
                                        const Common& common, bool owner) {
    const float weight = read(call.weight, channel, 1), bias = read(call.bias, channel);
    const Terms<float> terms{common.mean, weight * common.invstd, bias - common.offset * weight, 0,
                             0};
    if (owner && call.coefficients) {
      coefficient(call, kMean, stat) = common.mean;
      coefficient(call, kScale, stat) = terms.scale;
      coefficient(call, kShift, stat) = terms.shift;
      coefficient(call, kInvstd, stat) = common.invstd;
      coefficient(call, kOffset, stat) = common.offset;
      if (call.from_output)
        store_inverse(call, stat, weight, bias, sqrtf(common.variance) * common.invstd);
    }
    return terms;
  }

  static INLINE void store_inverse(const Call& call, Index stat, float weight, float bias,
                                   float spread) {
    const float smallest = call.dtype == Dtype::float16 ? 0x1p-14f : 0x1p-40f;
    const float rounding = call.dtype == Dtype::float32 ? 0x1p-20f : 0x1p-8f;
    const float divisor = fmaxf(fabsf(weight), fabsf(bias) * rounding + smallest);
    coefficient(call, kBias, stat) = bias;
    coefficient(call, kInverseWeight, stat) = (weight < 0 ? -1 : 1) / divisor;
    coefficient(call, kAmplification, stat) =
        ((bias == 0 ? 0 : fabsf(bias) / spread) + smallest / slope_of(call)) / fabsf(weight);
  }

  static INLINE bool tracks(const Call& call) {
    return call.batch_statistics && call.running_mean.data;
  }

  // Call before the batch is counted.
  template <class SumsOf>
  static INLINE void update_running(const Call& call, Index channel, SumsOf sums_of) {
    if (call.shape.groups == 0) return;
    Statistic sum{0, 0};
    for (Index group = 0; group < call.shape.groups; ++group) {
      const Statistic statistic =
          batch_statistic(call, sums_of(group * call.shape.channels + channel));
      sum.mean += statistic.mean, sum.variance += statistic.variance;
    }
    move_buffers(call, channel, sum, call.shape.groups);
  }

  static INLINE void move_buffers(const Call& call, Index channel, Statistic sum, Index groups) {
    const float old_mean = read(call.running_mean, channel);
    const float old_variance = read(call.running_var, channel);
    const double count = total_count(call);
    if (count < 2) return;
    if (!call.rank_weighted) sum.variance *= count / (count - 1);
    double momentum = call.momentum;
    if (momentum < 0) momentum = call.batches ? 1 / double(*call.batches + 1) : 0;
    const double kept = 1 - momentum, taken = momentum / double(groups);
    const float mean = float(kept * old_mean + taken * sum.mean);
    const float variance = float(kept * old_variance + taken * sum.variance);
    if (!fits(call.running_mean, mean) || !fits(call.running_var, variance)) return;
    write(call.running_mean, channel, mean);
    write(call.running_var, channel, variance);
  }

  static INLINE bool fits(const Vector& buffer, float value) {
    return is_finite(decode(buffer.dtype, encode(buffer.dtype, value)));
  }
};

struct Backward {
  // The normalised input is (value - centre) * factor - offset.
  struct Normalised {
    float factor, offset;
  };

  static INLINE Normalised normalised(const Call& call, Index stat) {
    if (call.from_output) return {coefficient(call, kInverseWeight, stat), 0};
    return {coefficient(call, kInvstd, stat), coefficient(call, kOffset, stat)};
  }

  static INLINE Terms<float> reduce_terms(const Call& call, Index stat) {
    return {coefficient(call, call.from_output ? kBias : kMean, stat),
            coefficient(call, kScale, stat), coefficient(call, kShift, stat), 0, 0};
  }

  // The scale goes in before the pooling, since it differs from channel to channel.
  static INLINE double pooling_factor(const Call& call, Index stat) {
    return coefficient(call, kScale, stat);
  }

  // Takes the sums of g and of g * (value - centre).
  static INLINE Sums shareable(const Call& call, Index stat, const Sums& sums) {
    if (call.shape.count() == 0) return sums;
    const Normalised x = normalised(call, stat);
    return {sums.first, sums.second * x.factor - sums.first * x.offset};
  }

  static INLINE void store(const Call& call, Index stat, const Sums& sums) {
    store_sums(call, stat, sums);
    if (call.shape.groups == 1) store_parameter_gradients(call, stat, sums);
  }

  static INLINE void add_groups(const Call& call, Index channel) {
    Sums sums{0, 0};
    for (Index group = 0; group < call.shape.groups; ++group)
      sums.add(load_sums(call, group * call.shape.channels + channel));
    store_parameter_gradients(call, channel, sums);
  }

  static INLINE void store_parameter_gradients(const Call& call, Index channel, const Sums& sums) {
    write(call.grad_bias, channel, float(sums.first));
    write(call.grad_weight, channel, float(sums.second));
  }

  // The means of g and of g * xhat.
  struct Common {
    float mean, projection;
  };

  static INLINE Common common(const Call& call, const Sums& sums) {
    const float share =
        1 / float(total_weight(call) * double(call.rank_weighted ? call.shape.count() : 1));
    return {float(sums.first) * share, float(sums.second) * share};
  }

  static INLINE Terms<float> map_terms(const Call& call, Index stat, const Sums& sums, bool owner) {
    if (!call.batch_statistics) return reduce_terms(call, stat);
    return terms_from(call, stat, 0, common(call, sums), owner);
  }

  static INLINE Terms<float> terms_from(const Call& call, Index stat, Index /*channel*/,
                                        const Common& common, bool /*owner*/) {
    Terms<float> terms = reduce_terms(call, stat);
    const Normalised x = normalised(call, stat);
    terms.constant = common.mean - x.offset * common.projection;
    terms.gain = x.factor * common.projection;
    return terms;
  }
};

}  // namespace mmsyncnorm
