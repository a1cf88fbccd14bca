// Lanes, and reductions over aligned groups of them. Every lane of a group receives the result.
#pragma once

#include <math.h>

#include "format/codes.h"
#include "format/faults.h"
#include "vendor/device.h"

namespace tq::gpu {

constexpr int kWarp = 32;
constexpr int kFoursome = 4; // neighbouring lanes
constexpr int kOctet = 8;
constexpr int kOctetsInWarp = kWarp / kOctet;

template <typename T> TQ_SHARED T clamped(T value, T low, T high) {
    return tq_min(tq_max(value, low), high);
}
template <typename T> TQ_SHARED T divide_up(T a, T b) { return (a + b - 1) / b; }

TQ_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }
TQ_DEVICE int warp_index() { return thread_index() >> 5; }
TQ_DEVICE int lane_in_octet() { return thread_index() & (kOctet - 1); }
TQ_DEVICE int octet_in_warp() { return lane_index() >> 3; }
TQ_DEVICE int lane_in_foursome() { return thread_index() & (kFoursome - 1); }
TQ_DEVICE int foursome_in_warp() { return lane_index() >> 2; }

// The same, in a way that tells the compiler that branching on it never splits a warp.
TQ_DEVICE int uniform_warp_index() {
    return static_cast<int>(shuffle(static_cast<uint32_t>(warp_index()), 0));
}

TQ_DEVICE float shuffle(float value, int lane) {
    return tq_float_of(shuffle(tq_bits_of(value), lane));
}

TQ_DEVICE float shuffle_xor(float value, int mask) {
    return tq_float_of(shuffle_xor(tq_bits_of(value), mask));
}

// The entry that the format's `tree` adds entry i to, for i below 32. Going from the last entry
// down makes it one loop, which every compiler unrolls.
TQ_DEVICE int tree_parent(int i) {
    return i - (i >= 16 ? 16 : i >= 8 ? 8 : i >= 4 ? 4 : i >= 2 ? 2 : 1);
}

// In the order of the format's `tree`.
template <int kLanes> TQ_DEVICE float sum_over(float value) {
    TQ_UNROLL
    for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

template <int kLanes> TQ_DEVICE uint32_t max_over(uint32_t value) {
    TQ_UNROLL
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
        value = tq_max(value, shuffle_xor(value, mask));
    }
    return value;
}

// Ignores NaN.
template <int kLanes> TQ_DEVICE float max_over(float value) {
    TQ_UNROLL
    for (int mask = kLanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

TQ_DEVICE void report(uint64_t *word, int kind, int64_t head, int64_t row) {
    claim_word(word, tq_make_fault(kind, head, row));
}

} // namespace tq::gpu
