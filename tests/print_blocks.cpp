// Reads a float32 shape and a thread count from each line, and prints their blocks as a line of
// JSON. The arguments are a processor's family and L2 bytes, and the address of the output.
#include <cstdlib>
#include <iostream>

#include "cpu/tiling.h"

namespace mmsyncnorm::cpu {
const Kernels kBaseline{}, kAvx2{}, kAvx512{};
}

int main(int, char** arguments) {
  using namespace mmsyncnorm;
  const cpu::Processor processor{cpu::Processor::Family(atol(arguments[1])), atol(arguments[2])};
  Call call{};
  call.result = reinterpret_cast<void*>(atol(arguments[3]));
  Shape& shape = call.shape;
  for (int threads;
       std::cin >> shape.groups >> shape.rows >> shape.channels >> shape.inner >> threads;) {
    const cpu::Tiling tiling(call, cpu::kBaseline, threads, processor);
    std::cout << '[' << tiling.threads << ',' << tiling.by_columns << ',' << tiling.bypasses_caches;
    for (Index i = 0; i < tiling.blocks(); ++i) {
      const cpu::Block block = tiling.block(i);
      std::cout << ",[" << block.group;
      for (const cpu::Range& range : {block.rows, block.channels, block.positions})
        std::cout << ',' << range.first << ',' << range.size;
      std::cout << ']';
    }
    std::cout << "]\n";
  }
}
