// How prefill brings one side of a stretch into shared memory, as float16 for the tensor cores.
//
// Both sides become a matrix of outputs by inputs, as in a tiled page. Within every 32, both
// indices are reordered so that a lane's fragments and sums are exactly its FoursomeSlice of a row.
// So queries and outputs are rotated in the registers that the tensor cores use.
#pragma once

#include "kernels/fast/levels.h"
#include "kernels/fast/stretches.h"

namespace tq::gpu::fast {

constexpr int kPrefillWarps = 8;
constexpr int kPrefillThreads = kPrefillWarps * kWarp;
constexpr int kHalfRange = 14; // float16 factors are scaled to below 2 to this power

// Where an index lies in the matrix, and the reverse: 8a + 2b + c swaps with 8b + 2a + c.
TQ_DEVICE int reordered(int index) {
    return (index & ~0x1e) | (index & 6) << 2 | (index & 0x18) >> 2;
}

// In the layout that start_product takes.
template <int kOutputs, int kInputs> struct Matrix {
    Wide runs[kOutputs / kRun][kInputs / kRun][kRun];

    TQ_DEVICE Wide &run(int row, int index) { return runs[row / kRun][index][row % kRun]; }
};

// Dividing by 2 to this power brings a largest magnitude to just below 2^range.
TQ_DEVICE int exponent_for(uint32_t largest, int range = kHalfRange) {
    return tq_max(tq_prescale_exponent(largest) + 1 - range, -126);
}

template <typename Block, typename Target>
TQ_DEVICE void store_as_output(Target &matrix, int output, const Block &inputs) {
    TQ_UNROLL
    for (int i = 0; i < inputs.kCount; i += 2) {
        const int column = reordered(Block::place(i));
        matrix.run(reordered(output), column / kRun).words[column % kRun / 2] =
            pack_halves(inputs[i], inputs[i + 1]);
    }
}

template <typename Block, typename Target>
TQ_DEVICE void store_as_input(Target &matrix, int input, const Block &outputs) {
    const int column = reordered(input);
    TQ_UNROLL
    for (int i = 0; i < outputs.kCount; i++) {
        Wide &run = matrix.run(reordered(Block::step(i)) + 2 * Block::lane(), column / kRun);
        as<uint16_t>(&run)[column % kRun] = static_cast<uint16_t>(pack_halves(outputs[i], 0.0f));
    }
}

// Float rows, each divided by a power of two of its own, which goes to `factors` times
// 2^kHalfRange. With `remainders`, stages what rounding to float16 loses. Hidden rows become zeros.
// Returns whether the rows were finite.
template <int kSide, int kDim, typename Target>
TQ_DEVICE bool stage_rows(Target &matrix, float *factors, const Stretch &stretch, bool remainders) {
    using Block = FoursomeSlice<kDim>;
    const Side side = stretch.sides[kSide];
    bool finite = true;
    TQ_NO_UNROLL
    for (int slot = thread_index() / kFoursome; slot < TQ_PAGE;
         slot += kPrefillThreads / kFoursome) {
        const int token = reordered(slot);
        Block row = {};
        if (tq_contains(stretch.tokens, token)) {
            with_float_format(side.format, [&](auto format) {
                row = load_block<Block, decltype(format)::value>(side.row(token));
            });
        }
        const uint32_t largest = largest_magnitude(row);
        const int exponent = exponent_for(largest);
        finite &= largest < TQ_INFINITY_BITS;
        multiply(row, tq_power_of_two(-exponent));
        if (Block::lane() == 0) factors[token] = tq_power_of_two(exponent + kHalfRange);
        if (remainders) {
            for (float &value : row.values) value -= widen(pack_halves(value, 0.0f), TQ_F16);
        }
        if constexpr (kSide == TQ_KEYS) {
            store_as_output(matrix, token, row);
        } else {
            store_as_input(matrix, token, row);
        }
    }
    return finite;
}

// A warp takes one tile's inputs, and a lane one output of every so many.
template <int kOutputs, int kInputs> struct TileSlice {
    static constexpr int kTiles = kInputs / TQ_TILE_INPUTS;
    static constexpr int kApart = kPrefillWarps / kTiles * kWarp;
    static constexpr int kCount = kOutputs / kApart;

    static TQ_DEVICE int tile() { return warp_index() % kTiles; }
    static TQ_DEVICE int row(int n) {
        return n * kApart + warp_index() / kTiles * kWarp + lane_index();
    }
    static TQ_DEVICE int output(int n) { return n * kApart + reordered(row(0)); }
};

// Stores level * scale_of(n, pair of inputs) + offset_of(n) for each of the lane's outputs.
template <int kBits, int kOutputs, int kInputs, typename Scales>
TQ_DEVICE void stage_codes(Matrix<kOutputs, kInputs> &matrix, const uint8_t *codes, Scales scale_of,
                           const uint32_t *offsets) {
    using Own = TileSlice<kOutputs, kInputs>;
    // A byte under this one makes the float16 1024 + byte, and levels come with a bias of 128.
    constexpr uint32_t kUpperBytes = 0x64 * TQ_EACH_BYTE;
    constexpr uint32_t kZeros = 0x64806480;
    codes += tq_tile_word_offset(kBits, kInputs, Own::output(0), Own::tile() * TQ_TILE_INPUTS);
    Span<kBits> spans[Own::kCount];
    TQ_UNROLL
    for (int i = 0; i < Own::kCount * kBits; i++) {
        const int offset = tq_tile_word_offset(kBits, kInputs, i / kBits * Own::kApart, 0);
        spans[i / kBits].words[i % kBits] =
            *as<uint32_t>(codes + offset + i % kBits * TQ_TILE_LINE);
    }
    Wide *first = &matrix.run(Own::row(0), 4 * Own::tile());
    TQ_UNROLL
    for (int n = 0; n < Own::kCount; n++) {
        uint32_t levels[TQ_TILE_QUADS];
        unpack_tile<kBits, 128>(spans[n], levels);
        TQ_UNROLL
        for (int b = 0; b < 4; b++) {
            Wide run;
            TQ_UNROLL
            for (int a = 0; a < 4; a++) {
                const uint32_t halves =
                    kIsInterleaved<kBits>
                        ? permute_bytes(levels[2 * a + b % 2], kUpperBytes, 0x4240 + b / 2 * 0x0101)
                        : permute_bytes(levels[2 * a + b / 2], kUpperBytes,
                                        0x4140 + b % 2 * 0x0202);
                run.words[a] = multiply_add_halves(subtract_halves(halves, kZeros),
                                                   scale_of(n, 4 * a + b), offsets[n]);
            }
            first[(n * Own::kApart / kRun * (kInputs / kRun) + b) * kRun] = run;
        }
    }
}

// Levels times their token's scale, times `factor`. Hidden keys may come out as anything.
template <int kDim>
TQ_DEVICE void stage_key_tiles(Matrix<TQ_PAGE, kDim> &matrix, Side keys, float factor) {
    using Own = TileSlice<TQ_PAGE, kDim>;
    uint16_t scales[Own::kCount];
    TQ_UNROLL
    for (int n = 0; n < Own::kCount; n++)
        scales[n] = as<uint16_t>(keys.scales<kDim>())[Own::output(n)];
    const auto scale_of = [&](int n, int) {
        return pack_halves(tq_from_bf16(scales[n]) * factor, tq_from_bf16(scales[n]) * factor);
    };
    const uint32_t zeros[Own::kCount] = {};
    with_tile_width(keys.format, [&](auto width) {
        stage_codes<decltype(width)::value>(matrix, keys.codes<kDim>(), scale_of, zeros);
    });
}

// The same plus `means`, which are rotated and in float16.
template <int kDim>
TQ_DEVICE void stage_value_tiles(Matrix<kDim, TQ_PAGE> &matrix, Side values, tq_interval tokens,
                                 float factor, const uint16_t *means) {
    using Own = TileSlice<kDim, TQ_PAGE>;
    const int token = Own::tile() * TQ_TILE_INPUTS + 2 * lane_index() % TQ_TILE_INPUTS;
    const uint32_t stored = as<uint32_t>(values.scales<kDim>())[token / 2];
    uint32_t offsets[Own::kCount];
    TQ_UNROLL
    for (int n = 0; n < Own::kCount; n++) offsets[n] = means[Own::output(n)] * 0x00010001u;
    with_tile_width(values.format, [&](auto width) {
        uint32_t scales[TQ_TILE_INPUTS / 2];
        const auto scale_of = [&](int n, int pair) {
            const float first = tq_contains(tokens, token) ? widen(stored, TQ_BF16) : 0.0f;
            const float second =
                tq_contains(tokens, token + 1) ? widen(stored >> 16, TQ_BF16) : 0.0f;
            if (n == 0) scales[pair] = shuffle(pack_halves(first * factor, second * factor), pair);
            return scales[pair];
        };
        stage_codes<decltype(width)::value>(matrix, values.codes<kDim>(), scale_of, offsets);
    });
}

} // namespace tq::gpu::fast
