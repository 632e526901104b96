// The four passes over one block. Compiled once for each instruction set.
#pragma once
#include "columns.h"
#include "planes.h"

namespace mmsyncnorm::cpu {
namespace {

template <class Body>
INLINE void with_memory(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) return body(Memory<Dtype::float32>{});
  if (dtype == Dtype::float16) return body(Memory<Dtype::float16>{});
  body(Memory<Dtype::bfloat16>{});
}

template <class M, class Op>
void reduce(const Shape& shape, const Block& block, const BlockTerms& terms, Sums* sums, Op op) {
  if (block.by_columns) return reduce_columns<M>(shape, block, terms, sums, op);
  reduce_planes<M>(shape, block, terms, sums, op);
}

template <class M, class Op>
void map(const Shape& shape, const Block& block, const BlockTerms& terms, Op op) {
  if (block.by_columns) return map_columns<M>(shape, block, terms, op);
  map_planes<M>(shape, block, terms, op);
}

// Each lane sums around its first value of the run, so a large mean cancels before it is squared.
// Runs are short, so an outlier in that place costs little.
template <class M>
struct Moments {
  static constexpr bool kReadsTerms = false;
  const void* x;

  struct Run {
    Pair<Floats> pivot, sum, squares, partial_count;
    int whole_count;

    INLINE void start_around(const Pair<Floats>& values) {
      for_each_half(
          [&](int h) { pivot[h] = values[h], sum[h] = squares[h] = partial_count[h] = Floats{}; });
      whole_count = 0;
    }
    INLINE void branch_from(const Run& other) { start_around(other.pivot); }
    INLINE void merge(const Run& part, WholeSpan) {
      merge_sums(part), whole_count += part.whole_count;
    }
    INLINE void merge(const Run& part, PartOfSpan) {
      merge_sums(part);
      for_each_half([&](int h) { partial_count[h] += part.partial_count[h]; });
    }
    INLINE void merge_sums(const Run& part) {
      for_each_half([&](int h) { sum[h] += part.sum[h], squares[h] += part.squares[h]; });
    }

    INLINE LaneSums finish(int h) const {
      const Doubles wide_pivot = widen(pivot[h]), wide_sum = widen(sum[h]);
      const Doubles total = wide_pivot * widen(partial_count[h] + float(whole_count)) + wide_sum;
      return {total, wide_pivot * (total + wide_sum) + widen(squares[h])};
    }
    INLINE LaneSums finish_both() const {
      LaneSums sums = finish(0);
      sums.add(finish(1));
      return sums;
    }
  };

  template <class Span>
  INLINE void start(Run& run, Index at, Span span) const {
    run.start_around(M::load(x, at, span));
  }

  INLINE void add(Run& run, const SpanTerms&, Index at, Index ahead, WholeSpan span) const {
    M::prefetch(x, at + ahead);
    const Pair<Floats> values = M::load(x, at, span);
    for_each_half([&](int h) { add(run, h, values[h] - run.pivot[h]); });
    run.whole_count += 1;
  }
  INLINE void add(Run& run, const SpanTerms&, Index at, Index ahead, PartOfSpan span) const {
    M::prefetch(x, at + ahead);
    const Pair<Floats> values = M::load(x, at, span), present = M::presence(span);
    for_each_half([&](int h) {
      add(run, h, present[h] > 0.f ? values[h] - run.pivot[h] : Floats{});
      run.partial_count[h] += present[h];
    });
  }
  static INLINE void add(Run& run, int h, Floats centred) {
    run.sum[h] += centred, run.squares[h] += centred * centred;
  }
};

template <class M, class Rule>
struct Normalize {
  const void *x, *residual;
  void* y;
  Rule rule;

  INLINE bool works_in_place() const { return false; }

  template <class Span>
  INLINE void operator()(const SpanTerms& terms, Index at, Index ahead, Span span) const {
    M::prefetch(x, at + ahead);
    M::prefetch(y, at + ahead);
    const Pair<Floats> values = M::load(x, at, span);
    Pair<Floats> z = both([&](int h) { return rule.before_activation(terms[h], values[h]); });
    if (residual) {
      const Pair<Floats> added = M::load(residual, at, span);
      z[0] += added[0], z[1] += added[1];
    }
    M::store(y, at, span, both([&](int h) { return rule.activated(z[h]); }));
  }
};

using Gradients = Pair<Gradient<Floats>>;

// `Load` gives the gradients of one span.
template <class Load>
struct GradSums {
  static constexpr bool kReadsTerms = true;
  Load load;

  struct Run {
    Pair<Floats> sum, products;

    INLINE void clear() {
      for_each_half([&](int h) { sum[h] = products[h] = Floats{}; });
    }
    INLINE void branch_from(const Run&) { clear(); }
    template <class Span>
    INLINE void merge(const Run& part, Span) {
      for_each_half([&](int h) { sum[h] += part.sum[h], products[h] += part.products[h]; });
    }
    INLINE LaneSums finish(int h) const { return {widen(sum[h]), widen(products[h])}; }
    INLINE LaneSums finish_both() const {
      return {widen(sum[0] + sum[1]), widen(products[0] + products[1])};
    }
  };

  template <class Span>
  INLINE void start(Run& run, Index, Span) const {
    run.clear();
  }

  template <class Span>
  INLINE void add(Run& run, const SpanTerms& terms, Index at, Index ahead, Span span) const {
    const Gradients gradients = load(terms, at, ahead, span);
    for_each_half([&](int h) {
      run.sum[h] += gradients[h].gated;
      run.products[h] += gradients[h].gated * gradients[h].centred;
    });
  }
};

template <class M, class Rule>
struct LoadGradient {
  const void *saved, *dy;
  Rule rule;

  template <class Span>
  INLINE Gradients operator()(const SpanTerms& terms, Index at, Index ahead, Span span) const {
    M::prefetch(saved, at + ahead), M::prefetch(dy, at + ahead);
    const Pair<Floats> values = M::load(saved, at, span), given = M::load(dy, at, span);
    return both([&](int h) { return rule.gradient(terms[h], values[h], given[h]); });
  }
};

// The same for a reduction from the input, which may also store the gated gradient.
template <class M, class Rule>
struct GateAndStore {
  const void *x, *dy, *y, *residual;
  void* grad_residual;
  Rule rule;

  template <class Span>
  INLINE Gradients operator()(const SpanTerms& terms, Index at, Index ahead, Span span) const {
    M::prefetch(x, at + ahead), M::prefetch(dy, at + ahead);
    const Pair<Floats> values = M::load(x, at, span), given = M::load(dy, at, span);
    Pair<Floats> z = both([&](int h) { return rule.before_activation(terms[h], values[h]); });
    if (const void* other = y ? y : residual) {
      M::prefetch(other, at + ahead);
      const Pair<Floats> loaded = M::load(other, at, span);
      for_each_half([&](int h) { z[h] = y ? loaded[h] : z[h] + loaded[h]; });
    }
    const Pair<Floats> gated = both([&](int h) { return rule.gated(z[h], given[h]); });
    if (grad_residual)
      M::prefetch(grad_residual, at + ahead), M::store(grad_residual, at, span, gated);
    return both([&](int h) { return Gradient<Floats>{values[h] - terms[h].centre, gated[h]}; });
  }
};

template <class M, class Rule>
struct GradInput {
  LoadGradient<M, Rule> load;
  void* dx;
  Statistics statistics;

  INLINE bool works_in_place() const { return load.dy == dx; }

  template <class Span>
  INLINE void operator()(const SpanTerms& terms, Index at, Index ahead, Span span) const {
    M::prefetch(dx, at + ahead);
    const Gradients gradients = load(terms, at, ahead, span);
    M::store(dx, at, span,
             both([&](int h) { return input_gradient(statistics, terms[h], gradients[h]); }));
  }
};

template <class M, class Rule>
struct FrozenGradInput {
  const void *y, *dy;
  void *dx, *grad_residual;
  Rule rule;

  INLINE bool works_in_place() const { return false; }

  template <class Span>
  INLINE void operator()(const SpanTerms& terms, Index at, Index ahead, Span span) const {
    M::prefetch(y, at + ahead), M::prefetch(dy, at + ahead), M::prefetch(dx, at + ahead);
    const Pair<Floats> outputs = M::load(y, at, span), given = M::load(dy, at, span);
    const Pair<Floats> gated = both([&](int h) { return rule.gated(outputs[h], given[h]); });
    if (grad_residual) M::store(grad_residual, at, span, gated);
    M::store(dx, at, span, both([&](int h) { return gated[h] * terms[h].scale; }));
  }
};

void moments(const Call& call, const Block& block, const BlockTerms& terms, Sums* sums) {
  with_memory(call.dtype, [&](auto memory) {
    reduce<decltype(memory)>(call.shape, block, terms, sums, Moments<decltype(memory)>{call.input});
  });
}

void normalize(const Call& call, const Block& block, const BlockTerms& terms) {
  with_memory(call.dtype, [&](auto memory) {
    with_activation(call, [&](auto rule) {
      using Op = Normalize<decltype(memory), decltype(rule)>;
      map<decltype(memory)>(call.shape, block, terms,
                            Op{call.input, call.residual, call.result, rule});
    });
  });
}

void grad_sums(const Call& call, const Block& block, const BlockTerms& terms, Sums* sums) {
  with_memory(call.dtype, [&](auto memory) {
    using M = decltype(memory);
    const auto sum = [&](auto load) {
      reduce<decltype(memory)>(call.shape, block, terms, sums, GradSums<decltype(load)>{load});
    };
    if (call.from_output)
      return sum(LoadGradient<M, FromOutput>{call.input, call.grad_output, inverse_rule(call)});
    with_activation(call, [&](auto rule) {
      sum(GateAndStore<M, decltype(rule)>{call.input, call.grad_output, call.output, call.residual,
                                          call.grad_residual, rule});
    });
  });
}

void frozen_grad_input(const Call& call, const Block& block, const BlockTerms& terms) {
  with_memory(call.dtype, [&](auto memory) {
    with_activation(call, [&](auto rule) {
      using Op = FrozenGradInput<decltype(memory), decltype(rule)>;
      if constexpr (decltype(rule)::kGatesByOutput)
        map<decltype(memory)>(
            call.shape, block, terms,
            Op{call.output, call.grad_output, call.result, call.grad_residual, rule});
    });
  });
}

void grad_input(const Call& call, const Block& block, const BlockTerms& terms) {
  if (call.is_frozen) return frozen_grad_input(call, block, terms);
  const void* dy = call.grad_residual ? call.grad_residual : call.grad_output;
  with_memory(call.dtype, [&](auto memory) {
    with_backward_rule(call, [&](auto rule) {
      using Op = GradInput<decltype(memory), decltype(rule)>;
      map<decltype(memory)>(call.shape, block, terms,
                            Op{{call.input, dy, rule}, call.result, statistics_of(call)});
    });
  });
}

}  // namespace
}  // namespace mmsyncnorm::cpu
