// The steps of docs/format.md that take a whole block, for a block held in Shares.
#pragma once

#include "kernels/rows.h"

namespace tq::gpu {

template <typename Block> TQ_DEVICE void multiply(Block &slice, float factor) {
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) slice[i] *= factor;
}

// As a tq_magnitude, so NaN is the largest of all.
template <typename Block> TQ_DEVICE uint32_t largest_magnitude(const Block &slice) {
    uint32_t largest = 0;
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) largest = tq_max(largest, tq_bits_of(slice[i]) << 1);
    return max_over<Block::kLanes>(largest) >> 1;
}

template <typename Block> TQ_DEVICE void prescale(Block &slice, int exponent) {
    const float floor = tq_float_of(tq_prescale_floor(exponent));
    const float factor = tq_power_of_two(-exponent);
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) {
        slice[i] = fabsf(slice[i]) < floor ? 0.0f : slice[i] * factor;
    }
}

// tree(a * b). At each step across lanes, partners each take over half of the sums that are left.
template <typename Block> TQ_DEVICE float sum_of_products(const Block &a, const Block &b) {
    Block sums;
    TQ_UNROLL
    for (int i = 0; i < a.kCount; i++) sums[i] = a[i] * b[i];
    TQ_UNROLL
    for (int i = a.kCount - 1; i >= kRun; i--) sums[tree_parent(i)] += sums[i];
    constexpr int kLeft = kRun / Block::kLanes;
    TQ_UNROLL
    for (int mask = Block::kLanes / 2; mask > 0; mask /= 2) {
        const bool upper = Block::lane() & mask;
        const int half = mask * kLeft;
        TQ_UNROLL
        for (int i = 0; i < kRun / 2; i++) {
            if (i >= half) continue;
            const float kept = upper ? sums[i + half] : sums[i];
            sums[i] = kept + shuffle_xor(upper ? sums[i] : sums[i + half], mask);
        }
    }
    static_assert(kLeft == 2);
    return sum_over<Block::kLanes>(sums[0]) + sum_over<Block::kLanes>(sums[1]);
}

template <typename Block> TQ_DEVICE void butterflies_in_lane(Block &slice, int distance) {
    TQ_UNROLL
    for (int i = 0; i < slice.kCount; i++) {
        if (i & distance) continue;
        const float a = slice[i];
        const float b = slice[i + distance];
        slice[i] = a + b;
        slice[i + distance] = a - b;
    }
}

template <typename Block> TQ_DEVICE void walsh_hadamard(Block &slice) {
    TQ_UNROLL
    for (int distance = 1; distance < kRun; distance *= 2) butterflies_in_lane(slice, distance);
    TQ_UNROLL
    for (int mask = 1; mask < Block::kLanes; mask *= 2) {
        const float sign = Block::lane() & mask ? -1.0f : 1.0f;
        TQ_UNROLL
        for (int i = 0; i < slice.kCount; i++) {
            slice[i] = add_signed(shuffle_xor(slice[i], mask), sign, slice[i]);
        }
    }
    TQ_UNROLL
    for (int distance = kRun; distance < slice.kCount; distance *= 2)
        butterflies_in_lane(slice, distance);
}

template <typename Block>
TQ_DEVICE void flip_signs(Block &slice, const tq_kernel_signs &signs, int round) {
    const uint32_t *words = signs.words + round * (Block::kSize / 32);
    const int lane = Block::lane();
    TQ_UNROLL
    for (int first = 0; first < slice.kCount; first += kRun) {
        const uint32_t *pair = words + Block::step(first) / 64 * 2;
        const uint32_t bits = permute_bytes(pair[0], pair[1], lane + Block::step(first) % 64 / 8);
        TQ_UNROLL
        for (int i = 0; i < kRun; i++) {
            if (bits >> i & 1) slice[first + i] = -slice[first + i];
        }
    }
}

// Neither direction applies the gain.
template <typename Block> TQ_DEVICE void rotate(Block &slice, const tq_kernel_signs &signs) {
    TQ_NO_UNROLL
    for (int round = 0; round < TQ_ROUNDS; round++) {
        flip_signs(slice, signs, round);
        walsh_hadamard(slice);
    }
}

template <typename Block> TQ_DEVICE void rotate_back(Block &slice, const tq_kernel_signs &signs) {
    TQ_NO_UNROLL
    for (int round = TQ_ROUNDS - 1; round >= 0; round--) {
        walsh_hadamard(slice);
        flip_signs(slice, signs, round);
    }
}

} // namespace tq::gpu
