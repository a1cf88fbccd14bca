// "Sealing and decoding" of docs/format.md, for tiled pages. A thread block takes one part of a
// page, which is a block of channels of one side, with a token for each foursome. The codes pass
// through shared memory, where rows turn into tiles.
#pragma once

#include "format/balance.h"
#include "format/sequences.h"
#include "kernels/decode.h"
#include "kernels/encode.h"
#include "kernels/tiles.h"

namespace tq::gpu {

constexpr int kTilingThreads = TQ_PAGE * kFoursome;
constexpr int kTilingWarps = kTilingThreads / kWarp;

struct TilingMemory {
    uint32_t codes[TQ_PAGE][TQ_BLOCK / 4 + 1]; // one to a byte; the spare word spreads the banks
    float sums[kTilingWarps][TQ_BLOCK];
    float lengths[TQ_PAGE];
    float totals[kTilingWarps]; // of the shares
    uint16_t means[TQ_BLOCK];
};

TQ_DEVICE TilingMemory &tiling_memory() { return *as<TilingMemory>(shared_memory()); }

// A warp has every sixteenth token, so that the tree of a mean starts among its lanes.
TQ_DEVICE int own_token() { return foursome_in_warp() * kTilingWarps + warp_index(); }

struct Part {
    uint8_t *data; // of the side
    const uint16_t *balance;
    int side;
    int format;
    int dim;
    int first; // channel of the block
    int head;

    TQ_DEVICE tq_tiled_part layout() const {
        return tq_tiled_part_of(tq_bits(format), dim, first / TQ_BLOCK);
    }
    TQ_DEVICE uint8_t *float_row() const {
        return data + own_token() * tq_bytes_per_row(format, dim);
    }
};

// Those of the keys, then those of the values.
TQ_SHARED int parts_of_page(int key_dim, int value_dim) {
    return tq_block_count(key_dim) + tq_block_count(value_dim);
}

TQ_DEVICE Part find_part(const tq_stretch &page, int head, int index, int key_dim, int value_dim) {
    const int value_block = index - tq_block_count(key_dim);
    if (value_block < 0) {
        return {const_cast<uint8_t *>(page.keys.data),
                page.balance,
                TQ_KEYS,
                page.keys.format,
                key_dim,
                index * TQ_BLOCK,
                head};
    }
    return {const_cast<uint8_t *>(page.values.data),
            nullptr,
            TQ_VALUES,
            page.values.format,
            value_dim,
            value_block * TQ_BLOCK,
            head};
}

// The float row of a foursome's token. One that has none is given a neighbour's, and writes
// nothing.
struct TokenRow {
    uint8_t *data;
    int format;
    int number; // in a fault
    bool exists;
};

// ---- Tiles: a thread for each output of each
// -----------------------------------------------------

struct TilePlace {
    uint8_t *word;
    int output;
    int input;
    bool exists;
};

TQ_DEVICE TilePlace own_tile(const Part &part) {
    const int size = tq_block_size(part.dim, part.first);
    const int outputs = tq_tiled_outputs(part.side, size);
    const int inputs = tq_tiled_inputs(part.side, size);
    const int output = thread_index() % outputs;
    const int input = thread_index() / outputs * TQ_TILE_INPUTS;
    if (input >= inputs) return {};
    return {part.data + part.layout().codes +
                tq_tile_word_offset(tq_bits(part.format), inputs, output, input),
            output, input, true};
}

TQ_DEVICE uint8_t &value_code(const TilePlace &place, int input) {
    return as<uint8_t>(tiling_memory().codes[place.input + input])[place.output];
}

TQ_DEVICE void read_tiles(const Part &part) {
    const TilePlace place = own_tile(part);
    if (!place.exists) return;
    TileCodes codes = {};
    with_tile_width(tq_bits(part.format), [&](auto width) {
        codes = load_tile_codes<decltype(width)::value>(place.word);
    });
    TQ_UNROLL
    for (int j = 0; j < TQ_TILE_QUADS; j++) {
        if (part.side == TQ_KEYS) {
            tiling_memory().codes[place.output][place.input / 4 + j] = codes.quads[j];
            continue;
        }
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            value_code(place, 4 * j + i) = static_cast<uint8_t>(codes.quads[j] >> 8 * i);
        }
    }
}

TQ_DEVICE void write_tiles(const Part &part) {
    const TilePlace place = own_tile(part);
    if (!place.exists) return;
    TileCodes codes = {};
    TQ_UNROLL
    for (int j = 0; j < TQ_TILE_QUADS; j++) {
        if (part.side == TQ_KEYS) {
            codes.quads[j] = tiling_memory().codes[place.output][place.input / 4 + j];
            continue;
        }
        TQ_UNROLL
        for (int i = 0; i < 4; i++)
            codes.quads[j] |= uint32_t{value_code(place, 4 * j + i)} << 8 * i;
    }
    with_tile_width(tq_bits(part.format), [&](auto width) {
        store_tile_codes<decltype(width)::value>(place.word, codes);
    });
}

// Where a quad of the foursome's Codes lies, with its codes one to a byte.
template <int kSize> TQ_DEVICE uint32_t &own_quad(int quad) {
    return tiling_memory().codes[own_token()][FoursomeShare<kSize>::place(4 * quad) / 4];
}

// Moves four codes of `bits` bits from `before` bits apart to `after`.
TQ_DEVICE uint32_t respace(uint32_t quad, int bits, int before, int after) {
    uint32_t moved = 0;
    TQ_UNROLL
    for (int i = 0; i < 4; i++) moved |= (quad >> i * before & ((1u << bits) - 1)) << i * after;
    return moved;
}

// ---- Sealing
// -------------------------------------------------------------------------------------

TQ_DEVICE void report_row(uint64_t *fault, const Part &part, const TokenRow &row, bool is_finite) {
    const int not_finite = part.side == TQ_KEYS ? TQ_FAULT_KEY : TQ_FAULT_VALUE;
    const int too_big = part.side == TQ_KEYS ? TQ_FAULT_KEY_RANGE : TQ_FAULT_VALUE_RANGE;
    if (row.exists) report(fault, is_finite ? too_big : not_finite, part.head, row.number);
}

// What the foursome's row of values counts for in the mean.
template <int kSize> TQ_DEVICE float share_of_mean(FoursomeShare<kSize> block) {
    FoursomeShare<kSize> ones;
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
    return tq_share_of_mean(length, shortest);
}

template <int kSize>
TQ_DEVICE void add_tokens_of_warp(const FoursomeShare<kSize> &block, float share) {
    const float total = sum_over<kWarp>(lane_in_foursome() == 0 ? share : 0.0f);
    if (lane_index() == 0) tiling_memory().totals[warp_index()] = total;
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        float sum = tq_term_of_mean(block[i], share);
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
TQ_DEVICE void prepare_part(const Part &part, const FoursomeShare<kSize> &block, bool keeps_means) {
    uint16_t *stored = as<uint16_t>(part.data + part.layout().means);
    const int channel = thread_index();
    if (keeps_means) {
        read_tiles(part);
    } else {
        add_tokens_of_warp(block, part.side == TQ_VALUES ? share_of_mean(block) : 1.0f);
        sync_block();
        if (channel < kSize) stored[channel] = finish_mean(channel);
    }
    if (channel < kSize) tiling_memory().means[channel] = stored[channel];
    sync_block();
}

template <int kSize> TQ_DEVICE void condition(FoursomeShare<kSize> &block, const Part &part) {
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

template <int kSize>
TQ_DEVICE void seal_as(const Part &part, const TokenRow &row, bool keeps_means,
                       const tq_kernel_rotation &rotation, uint64_t *fault) {
    auto block = load_share<FoursomeShare<kSize>>(row.data, row.format, part.first, part.dim);
    uint32_t largest = largest_magnitude(block);
    // A bad value spoils the mean, and so every row. It is named before they are.
    if (largest >= tq_seal_limit(part.format)) {
        report_row(fault, part, row, largest < TQ_INFINITY_BITS);
    }
    if (!tq_is_quantized(part.format)) {
        if (row.exists) store_share(part.float_row(), part.format, part.first, part.dim, block);
        return;
    }
    prepare_part(part, block, keeps_means);
    condition(block, part);

    largest = largest_magnitude(block);
    const int exponent = tq_prescale_exponent(largest);
    prescale(block, exponent);
    const Coded<kSize> coded =
        code_plane(block, exponent, make_encoder(part.format, true, kSize), rotation);
    if (largest >= TQ_INFINITY_BITS ||
        tq_magnitude(coded.scale) >= tq_overflow_magnitude(TQ_BF16)) {
        report_row(fault, part, row, true);
    }
    if (row.exists) {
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
}

// Unless `keeps_means`, every token has a row.
TQ_DEVICE void seal_part(const Part &part, const TokenRow &row, bool keeps_means,
                         const tq_kernel_rotation &rotation, uint64_t *fault) {
    if (tq_block_size(part.dim, part.first) == TQ_BLOCK) {
        seal_as<TQ_BLOCK>(part, row, keeps_means, rotation, fault);
    } else {
        seal_as<TQ_HALF_BLOCK>(part, row, keeps_means, rotation, fault);
    }
}

// ---- Decoding
// ------------------------------------------------------------------------------------

template <int kSize>
TQ_DEVICE FoursomeShare<kSize> decode_codes(const Part &part, const TokenRow &row,
                                            const tq_kernel_rotation &rotation, uint64_t *fault) {
    read_tiles(part);
    sync_block();
    const int bits = tq_bits(part.format);
    Codes<kSize> codes;
    TQ_UNROLL
    for (int q = 0; q < codes.kQuads; q++)
        codes.quads[q] = respace(own_quad<kSize>(q), bits, 8, bits);

    const tq_tiled_part layout = part.layout();
    const float scale = tq_from_bf16(as<uint16_t>(part.data + layout.scales)[own_token()]);
    if (is_spoiled(part.data + layout.means, part.balance, part.first, part.dim) ||
        !tq_is_finite(scale)) {
        report_row(fault, part, row, false);
    }
    FoursomeShare<kSize> block =
        decode(codes, make_codebook(bits, kSize), scale, rotation.planes[0]);
    TQ_UNROLL
    for (int i = 0; i < block.kCount; i++) {
        const int channel = part.first + block.place(i);
        if (channel >= part.dim) continue;
        const float mean = tq_from_bf16(as<uint16_t>(part.data + layout.means)[block.place(i)]);
        const float balance = part.balance ? tq_from_bf16(part.balance[channel]) : 1.0f;
        block[i] = saturate(tq_restore_key(block[i], mean, balance), TQ_F32);
    }
    return block;
}

template <int kSize>
TQ_DEVICE void decode_as(const Part &part, const TokenRow &row, const tq_kernel_rotation &rotation,
                         uint64_t *fault) {
    FoursomeShare<kSize> block = {};
    if (tq_is_quantized(part.format)) {
        block = decode_codes<kSize>(part, row, rotation, fault);
    } else {
        if (row.exists) {
            block = load_share<FoursomeShare<kSize>>(part.float_row(), part.format, part.first,
                                                     part.dim);
        }
        if (largest_magnitude(block) >= TQ_INFINITY_BITS) report_row(fault, part, row, false);
    }
    if (row.exists) store_share(row.data, row.format, part.first, part.dim, block);
}

TQ_DEVICE void decode_part(const Part &part, const TokenRow &row,
                           const tq_kernel_rotation &rotation, uint64_t *fault) {
    if (tq_block_size(part.dim, part.first) == TQ_BLOCK) {
        decode_as<TQ_BLOCK>(part, row, rotation, fault);
    } else {
        decode_as<TQ_HALF_BLOCK>(part, row, rotation, fault);
    }
}

} // namespace tq::gpu
