#include "operators/engine/packed_weights.h"

#include <algorithm>

#include "microkernels/isa.h"

namespace moespec {
namespace {

// bfloat16 holds every E8M0 and E4M3 scale. Both 16-bit types hold every zero point.
StoredType strip_scale_type(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 ? scale_type_of(dtype) : kStoredBFloat16;
}

void pack(const Weights& weights, uint8_t* to, Context& context) {
  const Strips& strips = weights.strips;
  BlockScales scales = weights.scales;
  // These would not leave the scales exact in 16 bits, so products apply them.
  scales.tensor_scales = nullptr;
  scales.factor = 1.0f;
  const size_t mark = context.scratch_mark();
  const ScaleBuffers buffers(scales.buffer_floats(), context);
  context.parallel_for(weights.experts * strips.parts, [&](int64_t task, int worker) {
    const int64_t expert = task / strips.parts, first = task % strips.parts * strips.part_columns,
                  end = first + strips.part_columns;
    for (int64_t column = first; column < end; column += kColumnPadding) {
      Product product{
          weights.matrix(expert), column, std::min(kColumnPadding, end - column), {}, 0, {}, {}, 0};
      scales.locate(expert, buffers.of(worker), product);
      scales.decode(expert, buffers.of(worker), product);
      microkernels().products[weights.scheme].pack(product, to + strips.offset(expert, column));
    }
  });
  context.release_scratch(mark);
}

}  // namespace

Weights packed_if_possible(const Weights& weights, Context& context) {
  const ProductKernels& kernels = microkernels().products[weights.scheme];
  if (!kernels.pack) return weights;
  Weights packed = weights;
  const BlockScales& scales = weights.scales;
  packed.first.strip_scales = strip_scale_type(scales.dtype);
  Strips& strips = packed.strips;
  strips.bytes = kernels.strip_bytes(packed.first);
  strips.columns = kernels.strip_columns;
  strips.parts = scales.gating == Gating::kConcat ? 2 : 1;
  strips.part_columns = weights.width / strips.parts;
  strips.part_strips = (strips.part_columns + strips.columns - 1) / strips.columns;
  const CopyRequest request{{weights.first.data, scales.values, scales.zeros},
                            {static_cast<int64_t>(scales.gating), weights.width, weights.depth()},
                            static_cast<size_t>(strips.offset(weights.experts, 0))};
  strips.data = context.kept_copy(request, [&](uint8_t* to) { pack(packed, to, context); });
  return strips.data ? packed : weights;
}

}  // namespace moespec
