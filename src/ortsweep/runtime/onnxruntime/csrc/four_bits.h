// Widens a matrix that is held in 4 bits.
#pragma once

#include "call.h"

namespace ortsweep {

// `pairs` has the two values of each byte. The last block may reach beyond the matrix.
inline void unpack(Call& call) {
  const auto codes = call.input<uint8_t>();
  const auto scales = call.input(), pairs = call.input();
  const auto sizes = call.input<int64_t>();
  const Shape shape(sizes.data, sizes.data + sizes.size);
  const Index elements = product(shape);
  require(codes.shape.size() == 2 && codes.shape[0] == scales.size, "the scales do not fit the codes");
  require(pairs.size == 512 && elements <= 2 * codes.size, "the codes do not fit the matrix");
  const Index half = codes.shape[1];
  float* matrix = call.output(shape);
  call.in_blocks(divide_up(elements, 2 * half), half / 8, [&](Index first, Index end) {
    for (Index block = first; block < end; ++block) {
      const uint8_t* __restrict bytes = codes.data + block * half;
      const float *__restrict table = pairs.data, scale = scales[block];
      float* __restrict values = matrix + 2 * half * block;
      const Index count = std::min(2 * half, elements - 2 * half * block);
      for (Index i = 0; i < count / 2; ++i) {
        values[2 * i] = table[2 * bytes[i]] * scale;
        values[2 * i + 1] = table[2 * bytes[i] + 1] * scale;
      }
      if (count % 2) values[count - 1] = table[2 * bytes[count / 2]] * scale;
    }
  });
}

}  // namespace ortsweep
