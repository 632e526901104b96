// Walks the first channels of a float32 tensor as one block. For each span it prints the first
// element, and the one that is asked for ahead of time.
#include <cstdlib>
#include <iostream>
#include <string>

#include "cpu/columns.h"
#include "cpu/planes.h"

using namespace mmsyncnorm;
using namespace mmsyncnorm::cpu;

// Serves as a map, and as a reduction that sums nothing.
struct Print {
  static constexpr bool kReadsTerms = false;

  struct Run {
    void branch_from(const Run&) {}
    template <class Span>
    void merge(const Run&, Span) {}
    LaneSums finish(int) const { return LaneSums{}; }
  };

  template <class Span>
  void start(Run&, Index, Span) const {}

  template <class Span>
  void add(Run&, const SpanTerms& terms, Index at, Index ahead, Span span) const {
    (*this)(terms, at, ahead, span);
  }

  template <class Span>
  void operator()(const SpanTerms&, Index at, Index ahead, Span) const {
    std::cout << at << ' ' << at + ahead << '\n';
  }
};

int main(int, char** arguments) {
  using M = Memory<Dtype::float32>;
  const auto next = [&] { return atol(*++arguments); };
  const std::string walk = *++arguments;
  const Shape shape{1, next(), next(), next()};
  Block block{};
  block.rows.size = shape.rows, block.positions.size = shape.inner;
  block.channels.size = next();
  block.streams = {next(), next()};

  static BlockTerms terms;
  static Sums sums[kMaxColumns];
  if (walk == "reduce_columns") reduce_columns<M>(shape, block, terms, sums, Print{});
  if (walk == "reduce_planes") reduce_planes<M>(shape, block, terms, sums, Print{});
  if (walk == "map_columns") map_columns<M, WholeSpan>(shape, block, terms, Print{});
  if (walk == "map_planes") map_planes<M, WholeSpan>(shape, block, terms, Print{});
}
