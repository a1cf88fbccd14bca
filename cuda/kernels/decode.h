// "Dequantize" of docs/format.md, for one plane of a block that a foursome holds.
#pragma once

#include "kernels/codes.h"
#include "kernels/transform.h"

namespace tq::gpu {

// flush(clamp(x, float32)), as comparisons of floats, which take the magnitude for free.
template <int kSize> TQ_DEVICE void limit_range(FoursomeSlice<kSize> &values) {
    TQ_UNROLL
    for (int i = 0; i < values.kCount; i++) {
        const bool tiny = fabsf(values[i]) <= tq_float_of(TQ_SMALLEST_NORMAL_BITS);
        values[i] = tiny ? 0.0f : saturate(values[i], TQ_F32);
    }
}

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> decode(const Codes<kSize> &codes, const Codebook &codebook,
                                      float scale, const tq_kernel_signs &signs) {
    FoursomeSlice<kSize> values = tq_has_codebook(codebook.bits)
                                      ? look_up(codebook, codes)
                                      : even_levels(codebook.bits, codes);
    rotate_back(values, signs);
    multiply(values, tq_hadamard_gain(kSize));
    multiply(values, tq_flush(scale));
    limit_range(values);
    return values;
}

} // namespace tq::gpu
