// Float rows in memory, and how a few lanes hold one block of a row in registers.
#pragma once

#include <type_traits>

#include "gpu/arguments.h"
#include "kernels/warp.h"

namespace tq::gpu {

// What one instruction loads or stores.
struct alignas(16) Wide {
    uint32_t words[4];
};

constexpr int kRun = 8; // consecutive values in a lane

// One lane's slice of a block that kLanes lanes hold: they take runs of eight values in turn. A run
// is one wide load of 16-bit floats, and a whole number of bytes of codes.
template <int kBlockSize, int kBlockLanes> struct Slice {
    static constexpr int kSize = kBlockSize;
    static constexpr int kLanes = kBlockLanes;
    static constexpr int kCount = kSize / kLanes;
    static constexpr int kRuns = kCount / kRun;
    float values[kCount];

    TQ_DEVICE float &operator[](int i) { return values[i]; }
    TQ_DEVICE float operator[](int i) const { return values[i]; }

    static TQ_DEVICE int lane() { return thread_index() & (kLanes - 1); }
    // Entry i is value number kRun * lane() + step(i) of the block.
    static TQ_DEVICE int step(int i) { return i / kRun * kLanes * kRun + i % kRun; }
    static TQ_DEVICE int place(int i) { return kRun * lane() + step(i); }
};

// Four lanes take the fewest instructions for a block, and eight finish a few blocks sooner.
template <int kSize> using FoursomeSlice = Slice<kSize, kFoursome>;
template <int kSize> using OctetSlice = Slice<kSize, kOctet>;

TQ_DEVICE uint8_t *row_at(const tq_kernel_rows &rows, int64_t head, int64_t row) {
    return rows.data + head * rows.head_stride + row * rows.row_stride;
}

template <typename T> TQ_DEVICE const T *as(const void *memory) {
    return static_cast<const T *>(memory);
}

template <typename T> TQ_DEVICE T *as(void *memory) { return static_cast<T *>(memory); }

TQ_DEVICE float widen(uint32_t bits, int format) {
    if (format == TQ_F32) return tq_float_of(bits);
    const auto low = static_cast<uint16_t>(bits);
    return format == TQ_F16 ? half_to_float(low) : tq_from_bf16(low);
}

// Not for NaN.
TQ_DEVICE float saturate(float value, int format) {
    return fminf(fmaxf(value, -tq_largest_value(format)), tq_largest_value(format));
}

TQ_DEVICE uint32_t narrow_pair(float first, float second, int format) {
    first = saturate(first, format);
    second = saturate(second, format);
    if (format == TQ_F16) return pack_halves(first, second);
    return tq_to_bf16(first) | static_cast<uint32_t>(tq_to_bf16(second)) << 16;
}

TQ_DEVICE uint32_t load_bits(const void *row, int format, int index) {
    return format == TQ_F32 ? as<uint32_t>(row)[index] : as<uint16_t>(row)[index];
}

TQ_DEVICE float load_value(const void *row, int format, int index) {
    return widen(load_bits(row, format, index), format);
}

// Saturates.
TQ_DEVICE void store_value(void *row, int format, int index, float value) {
    if (format == TQ_F32) {
        as<float>(row)[index] = value;
    } else {
        as<uint16_t>(row)[index] = static_cast<uint16_t>(narrow_pair(value, 0.0f, format));
    }
}

TQ_DEVICE bool takes_wide_access(const void *row, int dim) {
    return reinterpret_cast<uintptr_t>(row) % sizeof(Wide) == 0 && dim % kRun == 0;
}

// A Slice as memory holds it, with kPerWord values in a word. `first` is the block's first value in
// a row of `dim`; the padding beyond that reads as zeros, and is not written.
template <typename Block, int kPerWord> struct Packed {
    using Element = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;
    static constexpr int kCount = Block::kCount;
    static constexpr int kPerWide = 4 * kPerWord;
    Wide wides[kCount / kPerWide];

    TQ_DEVICE uint32_t &word_of(int i) {
        return wides[i / kPerWide].words[i % kPerWide / kPerWord];
    }
    TQ_DEVICE uint32_t bits_of(int i) { return word_of(i) >> i % kPerWord * 16; }

    static TQ_DEVICE Packed load(const void *row, int first, int dim) {
        const Element *own = as<Element>(row) + first + Block::place(0);
        const int left = dim - first - Block::place(0);
        Packed packed = {};
        if (takes_wide_access(row, dim)) {
            TQ_UNROLL
            for (int i = 0; i < kCount; i += kPerWide) {
                if (Block::step(i) < left)
                    packed.wides[i / kPerWide] = *as<Wide>(own + Block::step(i));
            }
            return packed;
        }
        TQ_UNROLL
        for (int i = 0; i < kCount; i++) {
            const uint32_t bits = Block::step(i) < left ? own[Block::step(i)] : 0;
            packed.word_of(i) |= bits << i % kPerWord * 16;
        }
        return packed;
    }

    TQ_DEVICE void store(void *row, int first, int dim) {
        Element *own = as<Element>(row) + first + Block::place(0);
        const int left = dim - first - Block::place(0);
        if (takes_wide_access(row, dim)) {
            TQ_UNROLL
            for (int i = 0; i < kCount; i += kPerWide) {
                if (Block::step(i) < left) *as<Wide>(own + Block::step(i)) = wides[i / kPerWide];
            }
            return;
        }
        TQ_UNROLL
        for (int i = 0; i < kCount; i++) {
            if (Block::step(i) < left) own[Block::step(i)] = static_cast<Element>(bits_of(i));
        }
    }
};

template <int kFormat, typename Block, int kPerWord>
TQ_DEVICE Block unpack(Packed<Block, kPerWord> packed) {
    Block slice;
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) {
        slice[i] = widen(packed.bits_of(i), kFormat);
    }
    return slice;
}

template <int kFormat, typename Block> TQ_DEVICE auto pack(const Block &slice) {
    constexpr int kPerWord = kFormat == TQ_F32 ? 1 : 2;
    Packed<Block, kPerWord> packed;
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i += kPerWord) {
        packed.word_of(i) = kFormat == TQ_F32
                                ? tq_bits_of(slice[i])
                                : narrow_pair(slice[i], slice[i + kPerWord - 1], kFormat);
    }
    return packed;
}

template <typename Block>
TQ_DEVICE Block load_slice(const void *row, int format, int first, int dim) {
    if (format == TQ_F32) return unpack<TQ_F32>(Packed<Block, 1>::load(row, first, dim));
    const auto packed = Packed<Block, 2>::load(row, first, dim);
    return format == TQ_F16 ? unpack<TQ_F16>(packed) : unpack<TQ_BF16>(packed);
}

// Saturates.
template <typename Block>
TQ_DEVICE void store_slice(void *row, int format, int first, int dim, const Block &slice) {
    if (format == TQ_F32) return pack<TQ_F32>(slice).store(row, first, dim);
    (format == TQ_F16 ? pack<TQ_F16>(slice) : pack<TQ_BF16>(slice)).store(row, first, dim);
}

} // namespace tq::gpu
