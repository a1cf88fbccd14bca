// Between the words of a tile and its codes, for one output. format/tiles.h has the layout.
#pragma once

#include "format/tiles.h"
#include "kernels/codes.h"

namespace tq::gpu {

// The 32 codes of one output in one tile, one to a byte.
struct TileCodes {
    uint32_t quads[TQ_TILE_QUADS];
};

constexpr int kTileLineWords = TQ_TILE_LINE / 4;

// As with_width, for the widths that a tiled page may have.
template <typename Function> TQ_DEVICE void with_tile_width(int bits, Function function) {
    with_width(bits, [&](auto width) {
        if constexpr (tq_code_kind(decltype(width)::value) == TQ_CODE_SIGN) {
            stop_kernel();
        } else {
            function(width);
        }
    });
}

// `first` is the output's first word in the tile.
template <int kBits> TQ_DEVICE TileCodes load_tile_codes(const uint8_t *first) {
    uint32_t words[kBits];
    TQ_UNROLL
    for (int w = 0; w < kBits; w++) words[w] = as<uint32_t>(first)[w * kTileLineWords];
    TileCodes codes = {};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_QUADS * TQ_MOST_PIECES; i++) {
        const int j = i / TQ_MOST_PIECES;
        const tq_code_piece piece = tq_code_piece_of(kBits, j, i % TQ_MOST_PIECES);
        if (piece.count > 0) codes.quads[j] |= TQ_PIECE_OF_WORD(piece, words[piece.word]);
    }
    return codes;
}

template <int kBits> TQ_DEVICE void store_tile_codes(uint8_t *first, const TileCodes &codes) {
    uint32_t words[kBits] = {};
    TQ_UNROLL
    for (int i = 0; i < TQ_TILE_QUADS * TQ_MOST_PIECES; i++) {
        const int j = i / TQ_MOST_PIECES;
        const tq_code_piece piece = tq_code_piece_of(kBits, j, i % TQ_MOST_PIECES);
        if (piece.count > 0) words[piece.word] |= TQ_PIECE_OF_QUAD(piece, codes.quads[j]);
    }
    TQ_UNROLL
    for (int w = 0; w < kBits; w++) as<uint32_t>(first)[w * kTileLineWords] = words[w];
}

TQ_DEVICE bool is_finite_bf16(uint16_t bits) { return tq_is_finite(tq_from_bf16(bits)); }

// Whether one of a block's means, or of the factors that `balance` has for it, is not finite. A
// whole warp asks.
TQ_DEVICE bool is_spoiled(const uint8_t *means, const uint16_t *balance, int first, int dim) {
    bool spoiled = false;
    TQ_UNROLL
    for (int base = 0; base < TQ_BLOCK; base += kWarp) {
        const int channel = tq_min(base + lane_index(), dim - first - 1);
        spoiled |= !is_finite_bf16(as<uint16_t>(means)[channel]);
        if (balance) spoiled |= !is_finite_bf16(balance[first + channel]);
    }
    return any_lane(spoiled);
}

} // namespace tq::gpu
