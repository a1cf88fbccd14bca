// "Quantize" of docs/format.md, for one block that a foursome holds.
#pragma once

#include "kernels/packing.h"
#include "kernels/transform.h"

namespace tq::gpu {

// What stays the same from block to block.
struct Encoder {
    int format;
    bool unbiased;
    Codebook codebook;
    float boundary; // above this lane's centroid
    float cells_per_unit;
};

TQ_DEVICE Encoder make_encoder(int format, bool unbiased, int size) {
    const Codebook codebook = make_codebook(tq_plane_bits(format, 0), size);
    if (!tq_has_codebook(codebook.bits)) return {format, unbiased, codebook, 0.0f, 0.0f};
    const int half = 1 << (codebook.bits - 1);
    const float boundary = (codebook.entry + shuffle(codebook.entry, lane_index() + 1)) * 0.5f;
    return {format, unbiased, codebook, boundary,
            static_cast<float>(half) / shuffle(boundary, 2 * half - 2)};
}

// The boundaries are spaced almost evenly. So in a grid with a cell for each, a cell lies wholly
// between the neighbours of its own boundary, and one comparison with that decides the code.
template <int kSize>
TQ_DEVICE Codes<kSize> nearest_codes(const Encoder &encoder, const FoursomeSlice<kSize> &unit) {
    const int count = 1 << encoder.codebook.bits;
    const uint32_t first_cell = tq_bits_of(TQ_ROUNDER) - (count / 2 - 1);
    Codes<kSize> codes = {};
    TQ_UNROLL
    for (int i = unit.kCount - 1; i >= 0; i--) {
        const uint32_t rounded = tq_bits_of(unit[i] * encoder.cells_per_unit + TQ_ROUNDER);
        const int cell = clamped(static_cast<int>(rounded - first_cell), 0, count - 2);
        const uint32_t above = tq_bits_of(shuffle(encoder.boundary, cell) - unit[i]) >> 31;
        codes.quads[i / 4] = codes.quads[i / 4] * count + (cell + above);
    }
    return codes;
}

// A plane before it is stored. Its codes mean nothing if its scale is 0.
template <int kSize> struct Coded {
    Codes<kSize> codes;
    float scale;
};

// The next functions take a prescaled block.

template <int kSize>
TQ_DEVICE Coded<kSize> code_evenly(FoursomeSlice<kSize> block, int exponent, int bits,
                                   const tq_kernel_rotation &rotation) {
    rotate(block, rotation.planes[0]);
    const float largest = tq_float_of(largest_magnitude(block));
    const float factor = tq_even_factor(bits, largest);
    Coded<kSize> coded = {
        {}, tq_shift_exponent(tq_even_scale(bits, largest, tq_hadamard_gain(kSize)), exponent)};
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        coded.codes.quads[i / 4] |= tq_even_code(bits, block[i] * factor) << i % 4 * bits;
    }
    return coded;
}

// Rotates the block to a unit vector, and returns its norm.
template <int kSize>
TQ_DEVICE float normalize(FoursomeSlice<kSize> &block, const tq_kernel_rotation &rotation) {
    const float norm = sqrtf(sum_of_products(block, block));
    rotate(block, rotation.planes[0]);
    multiply(block, tq_hadamard_gain(kSize) / norm);
    return norm;
}

template <int kSize>
TQ_DEVICE Coded<kSize> code_by_codebook(FoursomeSlice<kSize> block, int exponent,
                                        const Encoder &encoder,
                                        const tq_kernel_rotation &rotation) {
    const float norm = normalize(block, rotation);
    const Codes<kSize> codes = nearest_codes(encoder, block);
    float scale = norm;
    if (encoder.unbiased) scale /= sum_of_products(block, look_up(encoder.codebook, codes));
    return {codes, norm == 0.0f ? 0.0f : tq_shift_exponent(scale, exponent)};
}

// For any format of one plane.
template <int kSize>
TQ_DEVICE Coded<kSize> code_plane(const FoursomeSlice<kSize> &block, int exponent,
                                  const Encoder &encoder, const tq_kernel_rotation &rotation) {
    const int bits = encoder.codebook.bits;
    if (tq_has_codebook(bits)) return code_by_codebook(block, exponent, encoder, rotation);
    return code_evenly(block, exponent, bits, rotation);
}

template <int kSize> TQ_DEVICE Codes<kSize> sign_bits(const FoursomeSlice<kSize> &slice) {
    Codes<kSize> signs = {};
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) {
        if (slice[i] < 0.0f) signs.quads[i / 4] |= 1u << i % 4;
    }
    return signs;
}

// Returns the larger scale.
template <int kSize>
TQ_DEVICE float encode_with_residual(Destination to, const FoursomeSlice<kSize> &block,
                                     int exponent, const tq_kernel_rotation &rotation,
                                     const Encoder &encoder) {
    FoursomeSlice<kSize> unit = block;
    const float norm = tq_round_to_bf16(normalize(unit, rotation));
    const Codes<kSize> codes = nearest_codes(encoder, unit);

    FoursomeSlice<kSize> residual = look_up(encoder.codebook, codes);
    rotate_back(residual, rotation.planes[0]);
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        residual[i] = block[i] - residual[i] * tq_hadamard_gain(kSize) * norm;
    }
    prescale(residual, 0);
    const float residual_norm = tq_round_to_bf16(sqrtf(sum_of_products(residual, residual)));
    rotate(residual, rotation.planes[1]);

    const float scale = tq_shift_exponent(norm, exponent);
    const float residual_scale = tq_shift_exponent(residual_norm, exponent);
    const bool kept = scale != 0.0f;
    store_codes(to, TQ_TQ3_QJL, 0, codes, kept);
    store_codes(to, TQ_TQ3_QJL, 1, sign_bits(residual), kept);
    store_header(to, kept ? tq_header_of_two(scale, residual_scale) : 0);
    return fmaxf(scale, residual_scale);
}

// `largest` is the block's largest_magnitude. Returns false if a scale overflows.
template <int kSize>
TQ_DEVICE bool encode(Destination to, FoursomeSlice<kSize> block, uint32_t largest,
                      const Encoder &encoder, const tq_kernel_rotation &rotation) {
    const int exponent = tq_prescale_exponent(largest);
    prescale(block, exponent);
    if (encoder.format == TQ_TQ3_QJL) {
        return tq_is_finite(encode_with_residual(to, block, exponent, rotation, encoder));
    }
    const Coded<kSize> coded = code_plane(block, exponent, encoder, rotation);
    store_codes(to, encoder.format, 0, coded.codes, coded.scale != 0.0f);
    store_header(to, tq_bits_of(coded.scale));
    return tq_is_finite(coded.scale);
}

} // namespace tq::gpu
