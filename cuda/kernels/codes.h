// A block's codes in registers, and what they stand for.
#pragma once

#include "kernels/rows.h"

namespace tq::gpu {

template <int kBits> using Width = std::integral_constant<int, kBits>;

// Calls function(Width<bits>{}), for each width of TQ_CODE_TABLE. The public calls and the check of
// a page's entry let no other through, so one that arrives is a bug, and must not run as another.
template <typename Function> TQ_DEVICE void with_width(int bits, Function function) {
#define TQ_WIDTH_CASE(width, ...)                                                                  \
    case width: return function(Width<width>{});
    switch (bits) {
        TQ_CODE_TABLE(TQ_WIDTH_CASE)
    default: stop_kernel();
    }
#undef TQ_WIDTH_CASE
}

// The centroids of a width, repeated over the lanes of a warp. A shuffle then looks a code up,
// whatever bits lie above it. Evenly spaced codes need no entries.
struct Codebook {
    int bits;
    float entry;
};

template <int kBits> TQ_DEVICE float centroid_of_lane(int size) {
    constexpr int kHalf = 1 << (kBits - 1);
    const float halves[] = {TQ_CENTROID_HALVES};
    const int code = lane_index() % (2 * kHalf);
    float magnitude = 0.0f;
    TQ_UNROLL // registers cannot be indexed
        for (int i = kHalf; i < 2 * kHalf; i++) {
        if (i <= tq_place_in_halves(kBits, code))
            magnitude = halves[i] * tq_codebook_factor(kBits, size);
    }
    return tq_is_negative_code(kBits, code) ? -magnitude : magnitude;
}

TQ_DEVICE Codebook make_codebook(int bits, int size) {
    Codebook codebook = {bits, 0.0f};
    with_width(bits, [&](auto width) {
        constexpr int kBits = decltype(width)::value;
        if constexpr (tq_has_codebook(kBits)) codebook.entry = centroid_of_lane<kBits>(size);
    });
    return codebook;
}

// The codes of a Slice, as quads: four to a word, `bits` apart.
template <int kSize> struct Codes {
    static constexpr int kQuads = FoursomeSlice<kSize>::kCount / 4;
    uint32_t quads[kQuads];

    // That of entry i, with later codes above it.
    TQ_DEVICE uint32_t at(int i, int bits) const { return quads[i / 4] >> i % 4 * bits; }
};

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> look_up(const Codebook &codebook, const Codes<kSize> &codes) {
    FoursomeSlice<kSize> centroids;
    TQ_UNROLL
    for (int i = 0; i < centroids.kCount; i++) {
        centroids[i] = shuffle(codebook.entry, static_cast<int>(codes.at(i, codebook.bits)));
    }
    return centroids;
}

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> even_levels(int bits, const Codes<kSize> &codes) {
    FoursomeSlice<kSize> levels;
    TQ_UNROLL
    for (int i = 0; i < levels.kCount; i++) {
        levels[i] = static_cast<float>(tq_even_level(bits, codes.at(i, bits)));
    }
    return levels;
}

} // namespace tq::gpu
