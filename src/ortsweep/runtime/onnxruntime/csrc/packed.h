// Widens a matrix that is held in 4 or 8 bits.
#pragma once

#include "call.h"

namespace ortsweep {

// `of_bytes` has the one or two values of each byte. The last block may reach beyond the matrix.
inline void unpack(Call& call) {
  const auto codes = call.input<uint8_t>();
  const auto scales = call.input(), of_bytes = call.input();
  const auto sizes = call.input<int64_t>();
  const Shape shape(sizes.data, sizes.data + sizes.size);
  const Index elements = product(shape);
  require(codes.shape.size() == 2 && codes.shape[0] == scales.size, "the scales do not fit the codes");
  const Index in_a_byte = of_bytes.size == 512 ? 2 : 1;
  require(of_bytes.size == 256 * in_a_byte && elements <= in_a_byte * codes.size, "the codes do not fit the matrix");
  const Index width = codes.shape[1], length = in_a_byte * width;
  float* matrix = call.output(shape);
  call.in_blocks(divide_up(elements, length), length / 16, [&](Index first, Index end) {
    for (Index block = first; block < end; ++block) {
      const uint8_t* __restrict bytes = codes.data + block * width;
      const float *__restrict table = of_bytes.data, scale = scales[block];
      float* __restrict values = matrix + length * block;
      const Index count = std::min(length, elements - length * block);
      if (in_a_byte == 1) {
        for (Index i = 0; i < count; ++i) values[i] = table[bytes[i]] * scale;
        continue;
      }
      for (Index i = 0; i < count / 2; ++i) {
        values[2 * i] = table[2 * bytes[i]] * scale;
        values[2 * i + 1] = table[2 * bytes[i] + 1] * scale;
      }
      if (count % 2) values[count - 1] = table[2 * bytes[count / 2]] * scale;
    }
  });
}

}  // namespace ortsweep
