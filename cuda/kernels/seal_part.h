// Compressing rows into one part of a page. tiling.h says how the work is cut up.
#pragma once

#include "kernels/encode.h"
#include "kernels/tiling.h"

namespace tq::gpu {

// What the foursome's row of values counts for in the mean.
template <int kSize> TQ_DEVICE float weight_in_mean(FoursomeSlice<kSize> block) {
    FoursomeSlice<kSize> ones;
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        block[i] = fabsf(tq_flush(block[i]));
        ones[i] = 1.0f;
    }
    const float length = sum_of_products(block, ones);
    if (lane_in_foursome() == 0) tiling_memory().lengths[own_token()] = length;
    sync_block();
    float shortest = length;
    for (const float other : tiling_memory().lengths) shortest = fminf(shortest, other);
    return tq_weight_in_mean(length, shortest);
}

template <int kSize>
TQ_DEVICE void add_tokens_of_warp(const FoursomeSlice<kSize> &block, float weight) {
    const float total = sum_over<kWarp>(lane_in_foursome() == 0 ? weight : 0.0f);
    if (lane_index() == 0) tiling_memory().totals[warp_index()] = total;
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        float sum = tq_term_of_mean(block[i], weight);
        TQ_UNROLL
        for (int mask = kWarp / 2; mask >= kFoursome; mask /= 2) {
            sum = tq_flush(sum + shuffle_xor(sum, mask));
        }
        if (foursome_in_warp() == 0) tiling_memory().sums[warp_index()][block.place(i)] = sum;
    }
}

TQ_DEVICE uint16_t finish_mean(int channel) {
    float sums[kTilingWarps];
    TQ_UNROLL
    for (int i = 0; i < kTilingWarps; i++) sums[i] = tiling_memory().sums[i][channel];
    TQ_UNROLL
    for (int i = kTilingWarps - 1; i > 0; i--) {
        sums[tree_parent(i)] = tq_flush(sums[tree_parent(i)] + sums[i]);
    }
    float total = 0.0f;
    for (const float part : tiling_memory().totals) total += part;
    return tq_to_bf16(tq_flush(tq_divide(sums[0], total)));
}

// Leaves the means in shared memory, and the codes that are to stay.
template <int kSize>
TQ_DEVICE void prepare_part(const Part &part, const FoursomeSlice<kSize> &block, int means) {
    uint16_t *stored = part.means();
    const int channel = thread_index();
    if (means == TQ_FRESH_MEANS) {
        add_tokens_of_warp(block, part.side == TQ_VALUES ? weight_in_mean(block) : 1.0f);
        sync_block();
        if (channel < kSize) stored[channel] = finish_mean(channel);
    }
    if (means == TQ_ZERO_MEANS && channel < kSize) stored[channel] = 0;
    if (means == TQ_KEPT_MEANS && tq_lies_in_tiles(part.format)) read_tiles(part);
    if (channel < kSize) tiling_memory().means[channel] = stored[channel];
    sync_block();
}

template <int kSize> TQ_DEVICE void condition(FoursomeSlice<kSize> &block, const Part &part) {
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        const int channel = part.first + block.place(i);
        if (channel >= part.dim) continue;
        const float mean = tq_from_bf16(tiling_memory().means[block.place(i)]);
        block[i] = part.balance
                       ? tq_condition_key(block[i], mean, tq_from_bf16(part.balance[channel]))
                       : tq_centre(block[i], mean);
    }
}

// These two take a prescaled block, and return its scale.

template <int kSize>
TQ_DEVICE float store_blocks(const Part &part, bool exists, const FoursomeSlice<kSize> &block,
                             int exponent, const tq_kernel_rotation &rotation) {
    const Destination to = {part.row() + tq_block_offset(TQ_TQ3_QJL, part.first), exists};
    return encode_with_residual(to, block, exponent, rotation,
                                make_encoder(TQ_TQ3_QJL, true, kSize));
}

template <int kSize>
TQ_DEVICE float store_tiles(const Part &part, bool exists, const FoursomeSlice<kSize> &block,
                            int exponent, const tq_kernel_rotation &rotation) {
    const Coded<kSize> coded =
        code_plane(block, exponent, make_encoder(part.format, true, kSize), rotation);
    if (exists) {
        const int bits = tq_bits(part.format);
        TQ_UNROLL
        for (int q = 0; q < coded.codes.kQuads; q++) {
            own_quad<kSize>(q) =
                coded.scale == 0.0f ? 0 : respace(coded.codes.quads[q], bits, bits, 8);
        }
        uint16_t *scales = as<uint16_t>(part.data + part.layout().scales);
        if (lane_in_foursome() == 0) scales[own_token()] = tq_to_bf16(coded.scale);
    }
    sync_block();
    write_tiles(part);
    return coded.scale;
}

template <int kSize, bool kTakesBlocks>
TQ_DEVICE void seal_as(const Part &part, const TokenRow &row, int means,
                       const tq_kernel_rotation &rotation, uint64_t *fault) {
    auto block = load_slice<FoursomeSlice<kSize>>(row.data, row.format, part.first, part.dim);
    uint32_t largest = largest_magnitude(block);
    // A bad value spoils the mean, and so every row. It is named before they are.
    if (largest >= tq_seal_limit(part.format)) {
        report_row(fault, part, row, largest < TQ_INFINITY_BITS);
    }
    if (!tq_is_quantized(part.format)) {
        if (row.exists) store_slice(part.row(), part.format, part.first, part.dim, block);
        return;
    }
    prepare_part(part, block, means);
    condition(block, part);

    largest = largest_magnitude(block);
    const int exponent = tq_prescale_exponent(largest);
    prescale(block, exponent);
    const float scale = kTakesBlocks && tq_lies_in_blocks(part.format)
                            ? store_blocks(part, row.exists, block, exponent, rotation)
                            : store_tiles(part, row.exists, block, exponent, rotation);
    if (largest >= TQ_INFINITY_BITS || tq_magnitude(scale) >= tq_overflow_magnitude(TQ_BF16)) {
        report_row(fault, part, row, true);
    }
}

// Unless the means are kept, every token has a row.
template <bool kTakesBlocks>
TQ_DEVICE void seal_part(const Part &part, const TokenRow &row, int means,
                         const tq_kernel_rotation &rotation, uint64_t *fault) {
    if (tq_block_size(part.dim, part.first) == TQ_BLOCK) {
        seal_as<TQ_BLOCK, kTakesBlocks>(part, row, means, rotation, fault);
    } else {
        seal_as<TQ_HALF_BLOCK, kTakesBlocks>(part, row, means, rotation, fault);
    }
}

} // namespace tq::gpu
