// Codes to integer levels, four to a word, for dot products and attention.
//
// A byte permutation is a table of eight bytes that answers four look-ups at once, if the indices
// are nibbles. So codes are first spread to nibbles, mostly by multiplications, which run beside
// the logic unit that the permutations keep busy.
#pragma once

#include "kernels/codes.h"

namespace tq::gpu {

// The fewest codes that fill whole words at every width.
constexpr int kSpan = 32;
constexpr int kSpanLevelWords = kSpan / 4;

template <int kBits> struct Span {
    uint32_t words[kBits];
};

template <int kBits> TQ_DEVICE Span<kBits> load_span(const uint8_t *codes, int index) {
    Span<kBits> span;
    TQ_UNROLL
    for (int i = 0; i < kBits; i++) span.words[i] = as<uint32_t>(codes)[index * kBits + i];
    return span;
}

// Quarter `index` of a block's codes. That of a short block fills only the first half of a Span.
template <int kBits, int kSize>
TQ_DEVICE Span<kBits> load_quarter(const uint8_t *codes, int index) {
    if constexpr (kSize == TQ_BLOCK) {
        return load_span<kBits>(codes, index);
    } else {
        constexpr int kWords = (kBits + 1) / 2;
        Span<kBits> span = {};
        TQ_UNROLL
        for (int i = 0; i < kWords; i++) span.words[i] = as<uint32_t>(codes)[index * kBits / 2 + i];
        if constexpr (kBits % 2 == 1) { // odd quarters start in the middle of a word
            const uint32_t selector = index % 2 ? 0x5432 : 0x3210;
            TQ_UNROLL
            for (int i = 0; i < kWords; i++) {
                span.words[i] =
                    permute_bytes(span.words[i], span.words[tq_min(i + 1, kWords - 1)], selector);
            }
        }
        return span;
    }
}

// The levels of four codes from `first` on, each plus `bias`.
template <int kBits> TQ_SHARED constexpr uint32_t level_table(int first, int bias) {
    const int halves[] = {TQ_LEVEL_HALVES};
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) {
        const int code = (first + i) % (1 << kBits);
        const int magnitude = halves[tq_place_in_halves(kBits, code)];
        const int level = tq_is_negative_code(kBits, code) ? -magnitude : magnitude;
        word |= static_cast<uint32_t>((level + bias) & 0xff) << 8 * i;
    }
    return word;
}

// Moves the bits under `mask` up by `distance`, onto zeros.
TQ_DEVICE uint32_t move_up(uint32_t word, uint32_t mask, int distance) {
    return word + (word & mask) * ((1u << distance) - 1);
}

// Codes 8 * group to 8 * group + 7, one to a nibble.
template <int kBits> TQ_DEVICE uint32_t nibbles_of(const Span<kBits> &span, int group) {
    if constexpr (kBits == 4) {
        return span.words[group];
    } else {
        constexpr uint32_t kOne = (1u << kBits) - 1;
        constexpr uint32_t kTwo = (1u << 2 * kBits) - 1;
        constexpr uint32_t kFour = (1u << 4 * kBits) - 1;
        const int byte = group * kBits;
        const uint32_t low = span.words[byte / 4];
        const uint32_t high = span.words[(byte + kBits - 1) / 4];
        uint32_t codes = permute_bytes(low, high, 0x3210 + 0x1111 * (byte % 4));
        codes &= (1u << 8 * kBits) - 1;
        codes = move_up(codes, kFour << 4 * kBits, 16 - 4 * kBits);
        codes = move_up(codes, (kTwo << 2 * kBits) * 0x00010001u, 8 - 2 * kBits);
        return move_up(codes, (kOne << kBits) * 0x01010101u, 4 - kBits);
    }
}

// Of the four codes in the low half of `nibbles`.
template <int kBits, int kBias> TQ_DEVICE uint32_t look_up_levels(uint32_t nibbles) {
    constexpr uint32_t kTables[] = {level_table<kBits>(0, kBias), level_table<kBits>(4, kBias),
                                    level_table<kBits>(8, kBias), level_table<kBits>(12, kBias)};
    if constexpr (kBits < 4) {
        return permute_bytes(kTables[0], kTables[1], nibbles);
    } else {
        const uint32_t low = permute_bytes(kTables[0], kTables[1], nibbles & 0x7777);
        const uint32_t high = permute_bytes(kTables[2], kTables[3], nibbles & 0x7777);
        return permute_bytes(low, high, (nibbles >> 1 & 0x4444) | 0x3210);
    }
}

// Codes 4 * index to 4 * index + 3, one to a byte.
template <int kBits> TQ_DEVICE uint32_t bytes_of(const Span<kBits> &span, int index) {
    constexpr uint32_t kOne = (1u << kBits) - 1;
    constexpr uint32_t kTwo = (1u << 2 * kBits) - 1;
    const int first = 4 * index * kBits;
    uint32_t codes = span.words[first / 32] >> first % 32;
    if (first % 32 + 4 * kBits > 32) codes |= span.words[first / 32 + 1] << (32 - first % 32);
    codes = move_up(codes & ((1u << 4 * kBits) - 1), kTwo << 2 * kBits, 16 - 2 * kBits);
    return move_up(codes, (kOne << kBits) * 0x00010001u, 8 - kBits);
}

// kBias is 0 for signed bytes, or 128 for unsigned ones.
template <int kBits, int kBias>
TQ_DEVICE void unpack_levels(const Span<kBits> &span, uint32_t (&levels)[kSpanLevelWords]) {
    TQ_UNROLL
    for (int i = 0; i < kSpanLevelWords; i++) {
        if constexpr (tq_code_kind(kBits) == TQ_CODE_BYTE) {
            levels[i] = span.words[i] ^ kBias * 0x01010101u;
        } else if constexpr (tq_is_uniform(kBits)) {
            const uint32_t biased =
                2 * bytes_of(span, i) + (128 - tq_largest_level(kBits)) * 0x01010101u;
            levels[i] = biased ^ (128 - kBias) * 0x01010101u;
        } else {
            static_assert(tq_has_codebook(kBits));
            levels[i] = look_up_levels<kBits, kBias>(nibbles_of(span, i / 2) >> i % 2 * 16);
        }
    }
}

} // namespace tq::gpu
