// Chooses a call's variant and launch shape, by rule from the device's properties.
#pragma once
#include <math.h>

#include "grid.h"

namespace mmsyncnorm::cuda {

struct Properties {
  Index multiprocessors;
  Index shared_bytes_per_multiprocessor, shared_bytes_per_block;
  bool has_async_copies;
};

// The widest packs that the extents and the tensors' addresses, joined by OR, allow.
Variant variant_for(const Call& call, Index address_bits);

struct Plan {
  Grid grid;
  Index shared_bytes, partials;  // The second counts Sums.
  bool is_whole;                 // One kernel runs both stages.

  Index blocks() const { return Index(grid.tiles) * grid.splits; }
};

// `may_be_whole` says that nothing has to happen between the stages.
Plan plan_for(const Properties& device, const Shape& shape, const Variant& variant, bool backward,
              bool may_be_whole);

}  // namespace mmsyncnorm::cuda
