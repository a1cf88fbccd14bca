// Turning one part of a page back into floats. tiling.h says how the work is cut up.
#pragma once

#include "kernels/decode.h"
#include "kernels/packing.h"
#include "kernels/tiling.h"

namespace tq::gpu {

// These two clear `finite` if a scale is not.

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> decode_tiles(const Part &part, const tq_kernel_rotation &rotation,
                                            bool &finite) {
    read_tiles(part);
    sync_block();
    const int bits = tq_bits(part.format);
    Codes<kSize> codes;
    TQ_UNROLL
    for (int q = 0; q < codes.kQuads; q++)
        codes.quads[q] = respace(own_quad<kSize>(q), bits, 8, bits);
    const float scale = tq_from_bf16(as<uint16_t>(part.data + part.layout().scales)[own_token()]);
    finite &= tq_is_finite(scale);
    return decode(codes, make_codebook(bits, kSize), scale, rotation.planes[0]);
}

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> decode_blocks(const Part &part, const tq_kernel_rotation &rotation,
                                             bool &finite) {
    constexpr int kFormat = TQ_TQ3_QJL;
    const uint8_t *block = part.row() + tq_block_offset(kFormat, part.first);
    FoursomeSlice<kSize> sum = {};
    TQ_UNROLL
    for (int plane = 0; plane < TQ_MOST_PLANES; plane++) {
        const int bits = tq_plane_bits(kFormat, plane);
        const float scale = tq_scale_in_header(*as<uint32_t>(block), kFormat, plane);
        finite &= tq_is_finite(scale);
        const FoursomeSlice<kSize> own =
            decode(load_codes<kSize>(block + tq_codes_offset(kFormat, plane, kSize), bits),
                   make_codebook(bits, kSize), scale, rotation.planes[plane]);
        TQ_UNROLL
        for (int i = 0; i < sum.kCount; i++) sum[i] += own[i];
    }
    limit_range(sum);
    return sum;
}

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> decode_codes(const Part &part, float largest,
                                            const tq_kernel_rotation &rotation, bool &finite) {
    finite = !is_spoiled(as<uint8_t>(part.means()), part.balance, part.first, part.dim);
    FoursomeSlice<kSize> block = tq_lies_in_blocks(part.format)
                                     ? decode_blocks<kSize>(part, rotation, finite)
                                     : decode_tiles<kSize>(part, rotation, finite);
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        const int channel = part.first + block.place(i);
        if (channel >= part.dim) continue;
        const float mean = tq_from_bf16(part.means()[block.place(i)]);
        const float balance = part.balance ? tq_from_bf16(part.balance[channel]) : 1.0f;
        block[i] = tq_saturate(tq_restore_key(block[i], mean, balance), largest);
    }
    return block;
}

template <int kSize>
TQ_DEVICE void decode_as(const Part &part, const TokenRow &row, uint32_t limit,
                         const tq_kernel_rotation &rotation, uint64_t *fault) {
    FoursomeSlice<kSize> block = {};
    bool finite = true;
    if (tq_is_quantized(part.format)) {
        block = decode_codes<kSize>(part, tq_float_of(limit - 1), rotation, finite);
    } else {
        if (row.exists) {
            block = load_slice<FoursomeSlice<kSize>>(part.row(), part.format, part.first, part.dim);
        }
        finite = largest_magnitude(block) < TQ_INFINITY_BITS;
    }
    if (!finite) report_row(fault, part, row, false);
    if (row.exists) store_slice(row.data, row.format, part.first, part.dim, block);
}

// A magnitude from `limit` on becomes the largest below it.
TQ_DEVICE void decode_part(const Part &part, const TokenRow &row, uint32_t limit,
                           const tq_kernel_rotation &rotation, uint64_t *fault) {
    if (tq_block_size(part.dim, part.first) == TQ_BLOCK) {
        decode_as<TQ_BLOCK>(part, row, limit, rotation, fault);
    } else {
        decode_as<TQ_HALF_BLOCK>(part, row, limit, rotation, fault);
    }
}

} // namespace tq::gpu
