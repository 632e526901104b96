// Included ahead of the CUDA source, so that a C++ compiler accepts it. driver.cpp runs the result.
#pragma once
#include <math.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __fdividef(a, b) ((a) / (b))

struct Position {
  unsigned x;
};
extern Position threadIdx, blockIdx, gridDim;
void __syncthreads();
