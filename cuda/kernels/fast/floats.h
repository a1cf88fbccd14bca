// Floats in memory that is aligned to 16 bytes, as pages, pools and shared memory are.
#pragma once

#include "kernels/rows.h"

namespace tq::gpu::fast {

template <int kFormat> using FloatFormat = std::integral_constant<int, kFormat>;

template <typename Function> TQ_DEVICE void with_float_format(int format, Function function) {
    if (format == TQ_BF16) return function(FloatFormat<TQ_BF16>{});
    if (format == TQ_F16) return function(FloatFormat<TQ_F16>{});
    function(FloatFormat<TQ_F32>{});
}

// Neighbouring values of a row, which are loaded together and widened when they are used.
template <int kFormat, int kCount> struct Floats {
    static constexpr int kWords = kFormat == TQ_F32 ? kCount : kCount / 2;
    alignas(tq_min(4 * kWords, 16)) uint32_t words[kWords];

    static TQ_DEVICE Floats load(const void *row, int index) { return as<Floats>(row)[index]; }

    TQ_DEVICE float operator[](int i) const {
        if (kFormat == TQ_F32) return tq_float_of(words[i % kWords]);
        if (kFormat == TQ_BF16 && i % 2) return tq_float_of(words[i / 2] & 0xffff0000);
        return widen(words[i / 2] >> i % 2 * 16, kFormat);
    }
};

template <typename Block, int kFormat> TQ_DEVICE Block load_block(const void *row) {
    Block block;
    TQ_UNROLL
    for (int first = 0; first < block.kCount; first += kRun) {
        const auto run = Floats<kFormat, kRun>::load(row, Block::place(first) / kRun);
        TQ_UNROLL
        for (int i = 0; i < kRun; i++) block[first + i] = run[i];
    }
    return block;
}

// As float32, or as float16 with no saturation.
template <int kFormat, typename Block> TQ_DEVICE void store_block(void *row, const Block &block) {
    static_assert(kFormat == TQ_F32 || kFormat == TQ_F16);
    TQ_UNROLL
    for (int first = 0; first < block.kCount; first += kRun) {
        Floats<kFormat, kRun> run;
        TQ_UNROLL
        for (int w = 0; w < run.kWords; w++) {
            if constexpr (kFormat == TQ_F32) {
                run.words[w] = tq_bits_of(block[first + w]);
            } else {
                run.words[w] = pack_halves(block[first + 2 * w], block[first + 2 * w + 1]);
            }
        }
        as<Floats<kFormat, kRun>>(row)[Block::place(first) / kRun] = run;
    }
}

} // namespace tq::gpu::fast
