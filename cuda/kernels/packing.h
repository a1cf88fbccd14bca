// Between Codes in registers and a block's packed bytes.
#pragma once

#include "kernels/codes.h"

namespace tq::gpu {

// At most 32 bits of a plane's codes, from `first` on, with anything above them.
TQ_DEVICE uint32_t read_bits(const uint8_t *plane, unsigned first, int count) {
    const uint32_t *words = as<uint32_t>(plane);
    const uint64_t last_word = words[(first + count - 1) / 32];
    return static_cast<uint32_t>((last_word << 32 | words[first / 32]) >> first % 32);
}

template <int kSize> TQ_DEVICE Codes<kSize> load_codes(const uint8_t *plane, int bits) {
    Codes<kSize> codes;
    TQ_UNROLL
    for (int q = 0; q < codes.kQuads; q += 2) {
        const unsigned first = FoursomeSlice<kSize>::place(4 * q) * bits;
        if (kRun * bits <= 32) {
            codes.quads[q] = read_bits(plane, first, kRun * bits);
            codes.quads[q + 1] = codes.quads[q] >> 4 * bits;
        } else {
            codes.quads[q] = read_bits(plane, first, 4 * bits);
            codes.quads[q + 1] = read_bits(plane, first + 4 * bits, 4 * bits);
        }
    }
    return codes;
}

// Where a foursome writes a block. One that has no row still takes part in the warp's shuffles.
struct Destination {
    uint8_t *block;
    bool exists;
};

// A run of eight codes is `bits` bytes.
TQ_DEVICE void store_run(uint8_t *plane, int index, int bits, uint32_t first, uint32_t second) {
    const uint32_t both = first | second << 4 * bits % 32;
    if (bits == 4) {
        as<uint32_t>(plane)[index] = both;
    } else if (bits == 2) {
        as<uint16_t>(plane)[index] = static_cast<uint16_t>(both);
    } else if (bits == 8) {
        as<uint32_t>(plane)[2 * index] = first;
        as<uint32_t>(plane)[2 * index + 1] = second;
    } else {
        const uint64_t run = first | uint64_t{second} << 4 * bits;
        uint8_t *bytes = plane + index * bits;
        TQ_NO_UNROLL
        for (int i = 0; i < bits; i++) bytes[i] = static_cast<uint8_t>(run >> 8 * i);
    }
}

// Stores zeros unless `kept`.
template <int kSize>
TQ_DEVICE void store_codes(Destination to, int format, int plane, const Codes<kSize> &codes,
                           bool kept) {
    const int bits = tq_plane_bits(format, plane);
    uint8_t *start = to.block + tq_codes_offset(format, plane, kSize);
    TQ_UNROLL
    for (int run = 0; run < FoursomeSlice<kSize>::kRuns; run++) {
        const int index = run * kFoursome + lane_in_foursome();
        const uint32_t first = kept ? codes.quads[2 * run] : 0;
        const uint32_t second = kept ? codes.quads[2 * run + 1] : 0;
        if (bits == 3) { // four lanes make three words
            const uint32_t own = first | second << 12;
            const uint32_t next = shuffle(own, lane_index() + 1);
            const int shift = 8 * lane_in_foursome();
            const uint32_t word = own >> shift | next << (24 - shift);
            if (to.exists && shift < 24) as<uint32_t>(start)[index - run] = word;
        } else if (to.exists) {
            store_run(start, index, bits, first, second);
        }
    }
}

TQ_DEVICE void store_header(Destination to, uint32_t header) {
    if (to.exists && lane_in_foursome() == 0) *as<uint32_t>(to.block) = header;
}

} // namespace tq::gpu
