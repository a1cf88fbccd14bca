/* A team is the 32 or 16 neighbouring threads that hold one block, four values each. So a block is
 * loaded in one coalesced step, and rotated in registers and shuffles. */
#include "kernels/rows.metal"

/* A thread's place in a block of a row. */
struct Place {
    int block;
    int size;
    int quartet;
};

inline Place place_in(int dim, int block, int quartet) {
    return Place{block, tq_block_size(dim, block * TQ_BLOCK), quartet};
}

inline int team_width(Place place) { return place.size / TQ_MTL_QUARTET; }

/* False for the upper half of a SIMD group that meets the short block at the end of a long row. */
inline bool in_team(Place place) { return place.quartet < team_width(place); }

inline int first_channel(Place place) {
    return place.block * TQ_BLOCK + place.quartet * TQ_MTL_QUARTET;
}

inline uint team_max(uint value, Place place) {
    if (place.size == TQ_BLOCK) return simd_max(value);
    for (int gap = team_width(place) / 2; gap > 0; gap /= 2) {
        value = max(value, simd_shuffle_xor(value, ushort(gap)));
    }
    return value;
}

inline float team_peak(float4 quartet, Place place) {
    return tq_float_of(team_max(largest_magnitude(quartet), place));
}

/* The format's sum by halving. Addition commutes, so every thread gets the same bits. */
inline float tree(float4 quartet, Place place) {
    for (int gap = team_width(place) / 2; gap > 0; gap /= 2) {
        quartet = quartet + simd_shuffle_xor(quartet, ushort(gap));
    }
    return (quartet[0] + quartet[2]) + (quartet[1] + quartet[3]);
}

inline float4 prescale(float4 quartet, int exponent) {
    for (int i = 0; i < TQ_MTL_QUARTET; i++) quartet[i] = tq_prescale(quartet[i], exponent);
    return quartet;
}

inline float4 apply_signs(float4 quartet, constant tq_kernel_signs &signs, int turn, Place place) {
    const int bit = turn * place.size + place.quartet * TQ_MTL_QUARTET;
    const uint bits = signs.words[bit / 32] >> (bit % 32);
    for (int i = 0; i < TQ_MTL_QUARTET; i++) {
        quartet[i] = tq_float_of(tq_bits_of(quartet[i]) ^ (bits >> i << 31));
    }
    return quartet;
}

inline float4 walsh_hadamard(float4 a, Place place) {
    a = float4{a[0] + a[1], a[0] - a[1], a[2] + a[3], a[2] - a[3]};
    a = float4{a[0] + a[2], a[1] + a[3], a[0] - a[2], a[1] - a[3]};
    for (int gap = 1; gap < team_width(place); gap *= 2) {
        const float4 other = simd_shuffle_xor(a, ushort(gap));
        a = (place.quartet & gap) != 0 ? other - a : a + other;
    }
    return a;
}

/* Both directions leave out the gain. */
inline float4 rotate_forward(float4 quartet, constant tq_kernel_signs &signs, Place place) {
    for (int turn = 0; turn < TQ_ROUNDS; turn++) {
        quartet = walsh_hadamard(apply_signs(quartet, signs, turn, place), place);
    }
    return quartet;
}

inline float4 rotate_back(float4 quartet, constant tq_kernel_signs &signs, Place place) {
    for (int turn = TQ_ROUNDS - 1; turn >= 0; turn--) {
        quartet = apply_signs(walsh_hadamard(quartet, place), signs, turn, place);
    }
    return quartet;
}
