// Unpacking 32 tokens of one block of a page into shared memory, as staging.h does for rows.
// Those are two rows of tiles for keys, and one column for values.
#pragma once

#include "kernels/attention/staging.h"
#include "kernels/tiles.h"

namespace tq::gpu {

// Of a quad's codes, each plus 128.
template <int kBits> TQ_DEVICE uint32_t biased_levels(uint32_t quad) {
    if constexpr (tq_has_codebook(kBits)) {
        return look_up_levels<kBits, 128>(permute_bytes(quad | quad >> 4, 0, 0x4420));
    } else if constexpr (tq_is_uniform(kBits)) {
        return 2 * quad + (128 - tq_largest_level(kBits)) * TQ_EACH_BYTE;
    } else {
        return quad ^ 128 * TQ_EACH_BYTE;
    }
}

TQ_DEVICE TileCodes load_tile_levels(int bits, const uint8_t *first_word) {
    TileCodes levels = {};
    with_tile_width(bits, [&](auto width) {
        constexpr int kBits = decltype(width)::value;
        levels = load_tile_codes<kBits>(first_word);
        TQ_UNROLL
        for (int j = 0; j < TQ_TILE_QUADS; j++)
            levels.quads[j] = biased_levels<kBits>(levels.quads[j]);
    });
    return levels;
}

TQ_DEVICE tq_tiled_part part_of_side(const tq_side &side, int dim, int first) {
    return tq_tiled_part_of(tq_bits(side.format), dim, first / TQ_BLOCK);
}

// `side` has moved on by `token` rows, which tiles do not.
TQ_DEVICE const uint8_t *means_of_side(const tq_side &side, int token, int dim, int first) {
    return tq_means_of(side, dim, first / TQ_BLOCK) - token * side.stride;
}

template <int kSize> TQ_DEVICE float stage_plane(const Source &source, HalfRow *to) {
    constexpr int kFirst = tq_plane_bits(TQ_TQ3_QJL, 0);
    constexpr int kSecond = tq_plane_bits(TQ_TQ3_QJL, 1);
    if (source.plane == 0) {
        stage_spans<kFirst, kSize, TQ_TILE_INPUTS>(source, to);
    } else {
        stage_spans<kSecond, kSize, TQ_TILE_INPUTS>(source, to);
    }
    return tq_level_unit(source.plane == 0 ? kFirst : kSecond, kSize);
}

// As the next function, for a side in rows of blocks.
TQ_DEVICE float stage_blocks(const Source &source, int token, const uint16_t *balance,
                             HalfRow *to) {
    const float unit = tq_block_size(source.dim, source.first) == TQ_BLOCK
                           ? stage_plane<TQ_BLOCK>(source, to)
                           : stage_plane<TQ_HALF_BLOCK>(source, to);
    const uint8_t *means = means_of_side(source.rows, token, source.dim, source.first);
    if (is_spoiled(means, balance, source.first, source.dim)) return NAN;
    return load_scale(source, lane_index()) * unit;
}

// Takes the page's tokens from `token` on, and returns the scale of the lane's. A bad mean or
// balance spoils every token. A lane has a token of keys, but a channel of values.
template <bool kKeys>
TQ_DEVICE float stage_tiles(const Source &source, int token, const uint16_t *balance, HalfRow *to) {
    const int bits = tq_bits(source.rows.format);
    const int size = tq_block_size(source.dim, source.first);
    const tq_tiled_part part = part_of_side(source.rows, source.dim, source.first);
    const uint8_t *side = source.rows.data;
    const int lane = lane_index();
    const float scale = tq_from_bf16(as<uint16_t>(side + part.scales)[token + lane]);
    const bool spoiled = is_spoiled(side + part.means, balance, source.first, source.dim);
    TQ_NO_UNROLL
    for (int channel = 0; channel < size; channel += kWarp) {
        const int offset = kKeys ? tq_tile_word_offset(bits, size, token + lane, channel)
                                 : tq_tile_word_offset(bits, TQ_PAGE, channel + lane, token);
        const TileCodes levels = load_tile_levels(bits, side + part.codes + offset);
        TQ_UNROLL
        for (int run = 0; run < TQ_TILE_INPUTS / kRun; run++) {
            const Wide halves = levels_to_halves(levels.quads[2 * run], levels.quads[2 * run + 1]);
            if constexpr (kKeys) {
                to[lane].wides[channel / kRun + run] = halves;
            } else {
                TQ_UNROLL
                for (int i = 0; i < kRun; i++) {
                    as<uint16_t>(to + run * kRun + i)[channel + lane] =
                        static_cast<uint16_t>(halves.words[i / 2] >> i % 2 * 16);
                }
            }
        }
    }
    return spoiled ? NAN : scale * tq_level_unit(bits, size);
}

} // namespace tq::gpu
