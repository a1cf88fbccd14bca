/* What one code stands for, and how a rotated value becomes one. Nothing here knows how codes are
 * packed. A code is passed as the unsigned number that its bits spell. */
#ifndef TQ_FORMAT_CODES_H
#define TQ_FORMAT_CODES_H

#include "format/blocks.h"

/* Whether centroids and levels are looked up. The other codes are evenly spaced: their level is
 * their centroid, and is computed. */
TQ_SHARED_CONSTEXPR bool tq_has_codebook(int bits) { return bits <= TQ_CODEBOOK_BITS; }

/* What centroids and their unit are multiplied by, in float32, for a block of this size. */
TQ_SHARED float tq_codebook_factor(int bits, int size) {
    return size == TQ_BLOCK || !tq_has_codebook(bits) ? 1.0f : 1.41421356237f;
}

/* What a level of 1 stands for. */
TQ_SHARED float tq_level_unit(int bits, int size) {
    return tq_code_unit(bits) * tq_codebook_factor(bits, size);
}

/* Levels may stand in for centroids in attention over heads of at least this size. In a narrower
 * one most of the format's error falls on padding, and what is left no longer hides theirs. */
#define TQ_LEAST_DIM_FOR_LEVELS 8

/* ---- Codebooks ---- */

/* Where a code's magnitude is in TQ_CENTROID_HALVES and TQ_LEVEL_HALVES. */
TQ_SHARED_CONSTEXPR int tq_place_in_halves(int bits, int code) {
    return code >= 1 << (bits - 1) ? code : (1 << bits) - 1 - code;
}

TQ_SHARED_CONSTEXPR bool tq_is_negative_code(int bits, int code) {
    return tq_code_kind(bits) == TQ_CODE_SIGN ? code == 1 : code < 1 << (bits - 1);
}

/* ---- Evenly spaced codes. `largest` is the largest magnitude of the rotated block. ---- */

/* 1.5 * 2^23. Adding it leaves the nearest integer in the low bits, with ties to even. */
#define TQ_ROUNDER 12582912.0f

/* Uniform codes are unsigned, and a step of one raises their level by two. */
TQ_SHARED_CONSTEXPR bool tq_is_uniform(int bits) { return tq_code_kind(bits) == TQ_CODE_UNIFORM; }

/* The steps from zero to the largest level. */
TQ_SHARED float tq_even_steps(int bits) {
    return (float)tq_largest_level(bits) * (tq_is_uniform(bits) ? 0.5f : 1.0f);
}

/* What rotated values are multiplied by. */
TQ_SHARED float tq_even_factor(int bits, float largest) {
    return tq_divide(tq_even_steps(bits), largest);
}

/* The code of such a product. */
TQ_SHARED uint32_t tq_even_code(int bits, float product) {
    const float zero = tq_is_uniform(bits) ? tq_even_steps(bits) : 0.0f;
    return tq_bits_of((product + zero) + TQ_ROUNDER) & ((1u << bits) - 1);
}

/* The scale of the prescaled block. */
TQ_SHARED float tq_even_scale(int bits, float largest, float gain) {
    return tq_divide(largest * gain, (float)tq_largest_level(bits));
}

/* Ignores whatever lies above the code's bits. */
TQ_SHARED int tq_even_level(int bits, uint32_t code) {
    const uint32_t mask = (1u << bits) - 1;
    if (tq_is_uniform(bits)) return 2 * (int)(code & mask) - (int)mask;
    return (int32_t)(code << (32 - bits)) >> (32 - bits);
}

/* ---- Queries, for dot products. `largest` is that of the prescaled and rotated query. ---- */

/* What it is multiplied by before it is rounded to integers. */
TQ_SHARED float tq_query_factor(int bits, float largest) {
    return largest == 0.0f ? 0.0f : tq_divide((float)tq_query_limit(bits), largest);
}

/* What one of those integers times a level of one is worth. */
TQ_SHARED float tq_query_step(int bits, int size, float largest, float gain, int exponent) {
    const float spacing = tq_divide(largest * gain, (float)tq_query_limit(bits));
    return tq_shift_exponent(spacing * tq_level_unit(bits, size), exponent);
}

#endif
