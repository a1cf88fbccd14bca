/* Every format, and every code that formats are made of. All back ends, the checks of the public
 * calls and the names come from these two tables. docs/format.md is the definition. */
#ifndef TQ_FORMAT_FORMATS_H
#define TQ_FORMAT_FORMATS_H

#include "format/portable.h"

/* A table is read by a macro that makes one term of an expression from each row.
 * NOLINTBEGIN(bugprone-macro-parentheses) */

/* ---- Formats ---- */

/* In the order of tq_format's numbers. `residual` is the bits of a second code for each value, and
 * `error` the expected squared error of a unit vector. `wider` is where the guard goes from this
 * format. */
/* clang-format off */
#define TQ_FORMAT_TABLE(FORMAT)                                                                    \
    /*     id       name        bits residual error      wider */                                  \
    FORMAT(F32,     "float32",  32,  0,       0.0f,      EXACT)                                    \
    FORMAT(F16,     "float16",  16,  0,       0.0f,      EXACT)                                    \
    FORMAT(BF16,    "bfloat16", 16,  0,       0.0f,      EXACT)                                    \
    FORMAT(TQ2,     "tq2",      2,   0,       0.116f,    TQ3)                                      \
    FORMAT(TQ3,     "tq3",      3,   0,       0.0340f,   TQ4)                                      \
    FORMAT(TQ4,     "tq4",      4,   0,       0.0093f,   TQ5)                                      \
    FORMAT(TQ8,     "tq8",      8,   0,       0.000042f, EXACT)                                    \
    FORMAT(TQ3_QJL, "tq3_qjl",  3,   1,       0.0193f,   TQ4)                                      \
    FORMAT(TQ5,     "tq5",      5,   0,       0.0028f,   TQ6)                                      \
    FORMAT(TQ6,     "tq6",      6,   0,       0.00068f,  TQ8)
/* clang-format on */

/* TQ_F32, TQ_TQ3 and so on, for languages that cannot include turboquant.h. */
#define TQ_ID_ENTRY(id, ...) TQ_##id,
enum { TQ_FORMAT_TABLE(TQ_ID_ENTRY) TQ_FORMATS };
enum { TQ_EXACT = -1 };

/* Sets of formats have a bit for each number. */
#define TQ_ALL_FORMATS ((1u << TQ_FORMATS) - 1)

/* Whatever takes a format from outside asks this first. The rest take only known formats. */
TQ_SHARED_CONSTEXPR bool tq_is_format(int format) { return format >= 0 && format < TQ_FORMATS; }
TQ_SHARED_CONSTEXPR bool tq_is_quantized(int format) { return format >= TQ_TQ2; }

/* Kernels ask for widths often, so that column becomes one constant with four bits for a format. */
TQ_STATIC_ASSERT(TQ_FORMATS <= 16);
#define TQ_BITS_ENTRY(id, name, bits, residual, ...)                                               \
    (uint64_t)(((bits) + (residual)) & 15) << 4 * TQ_##id |
#define TQ_RESIDUAL_ENTRY(id, name, bits, residual, ...)                                           \
    (residual) && format == TQ_##id ? (residual):

/* Bits a value, without the scale: in a quantized format, in its second code, and in any format. */
TQ_SHARED_CONSTEXPR int tq_code_bits(int format) {
    return (int)((TQ_FORMAT_TABLE(TQ_BITS_ENTRY) 0) >> 4 * (format & 15)) & 15;
}
TQ_SHARED_CONSTEXPR int tq_residual_bits(int format) {
    return TQ_FORMAT_TABLE(TQ_RESIDUAL_ENTRY) 0;
}
TQ_SHARED_CONSTEXPR int tq_bits(int format) {
    return tq_is_quantized(format) ? tq_code_bits(format) : format == TQ_F32 ? 32 : 16;
}

#define TQ_ERROR_ENTRY(id, name, bits, residual, error, ...) format == TQ_##id ? (error):

TQ_SHARED_CONSTEXPR float tq_squared_error(int format) {
    return TQ_FORMAT_TABLE(TQ_ERROR_ENTRY) 0.0f;
}

/* ---- Codes ---- */

enum {
    TQ_CODE_NONE,     /* no code has this width */
    TQ_CODE_SIGN,     /* a set bit is negative */
    TQ_CODE_CODEBOOK, /* picks one of the centroids below, for a block scaled by its norm */
    TQ_CODE_UNIFORM,  /* counts odd levels from the lowest; scaled by the largest magnitude */
    TQ_CODE_BYTE      /* a signed byte; scaled likewise */
};

#define TQ_NARROW_LIMIT 127 /* of an integer that is one signed byte */
#define TQ_WIDE_LIMIT 32512 /* of one that splits into two */

/* A width names its code. In a dot product a code counts as an integer, its level, times `unit`,
 * and the query is rounded to integers up to its limit. */
/* clang-format off */
#define TQ_CODE_TABLE(CODE)                                                                        \
    /*   bits kind      largest level  unit             query limit */                             \
    CODE(1,   SIGN,     1,             0.11077836568f,  TQ_NARROW_LIMIT)                           \
    CODE(2,   CODEBOOK, 10,            0.01331630499f,  TQ_NARROW_LIMIT)                           \
    CODE(3,   CODEBOOK, 25,            0.007477204747f, TQ_NARROW_LIMIT)                           \
    CODE(4,   CODEBOOK, 121,           0.001976726451f, TQ_NARROW_LIMIT)                           \
    CODE(5,   UNIFORM,  31,            1.0f,            TQ_WIDE_LIMIT)                             \
    CODE(6,   UNIFORM,  63,            1.0f,            TQ_WIDE_LIMIT)                             \
    CODE(8,   BYTE,     127,           1.0f,            TQ_WIDE_LIMIT)
/* clang-format on */

#define TQ_CODEBOOK_BITS 4 /* the widest codes whose centroids are looked up */

/* The positive halves of the codebooks, for blocks of 128. See tq_codebook_factor for 64. */
#define TQ_CENTROIDS_1 0.11077836568f /* sqrt(pi / 256) */
#define TQ_CENTROIDS_2 0.04002746648f, 0.13311451677f
#define TQ_CENTROIDS_3 0.02174971335f, 0.06702922184f, 0.11879501670f, 0.18904037194f
#define TQ_CENTROIDS_4                                                                             \
    0.01173284982f, 0.03539017687f, 0.05962130617f, 0.08507481024f, 0.11276586366f,                \
        0.14430970077f, 0.18317108416f, 0.23961253307f

/* Their levels. Those of 2 and 3 bits are small enough that eight products with a query add up in
 * 16 bits. */
#define TQ_LEVELS_1 1
#define TQ_LEVELS_2 3, 10
#define TQ_LEVELS_3 3, 9, 16, 25
#define TQ_LEVELS_4 6, 18, 30, 43, 57, 73, 93, 121

/* All of either in one list, where the half for b bits starts at 2^(b - 1). */
#define TQ_CENTROID_HALVES 0, TQ_CENTROIDS_1, TQ_CENTROIDS_2, TQ_CENTROIDS_3, TQ_CENTROIDS_4
#define TQ_LEVEL_HALVES 0, TQ_LEVELS_1, TQ_LEVELS_2, TQ_LEVELS_3, TQ_LEVELS_4

/* The set of widths, as a constant with a bit for each. */
#define TQ_WIDTH_ENTRY(bits, ...) 1 << (bits) |
#define TQ_CODE_WIDTHS (TQ_CODE_TABLE(TQ_WIDTH_ENTRY) 0)

#define TQ_KIND_ENTRY(width, kind, ...) bits == (width) ? TQ_CODE_##kind:
#define TQ_LARGEST_ENTRY(width, kind, largest, ...) bits == (width) ? (largest):
#define TQ_UNIT_ENTRY(width, kind, largest, unit, ...) bits == (width) ? (unit):
#define TQ_LIMIT_ENTRY(width, kind, largest, unit, limit) bits == (width) ? (limit):

TQ_SHARED_CONSTEXPR int tq_code_kind(int bits) { return TQ_CODE_TABLE(TQ_KIND_ENTRY) TQ_CODE_NONE; }
TQ_SHARED_CONSTEXPR int tq_largest_level(int bits) { return TQ_CODE_TABLE(TQ_LARGEST_ENTRY) 0; }
TQ_SHARED_CONSTEXPR float tq_code_unit(int bits) { return TQ_CODE_TABLE(TQ_UNIT_ENTRY) 0.0f; }
TQ_SHARED_CONSTEXPR int tq_query_limit(int bits) { return TQ_CODE_TABLE(TQ_LIMIT_ENTRY) 0; }

/* A format cannot name a width that has no code, so kernels that serve this table serve them all.
 */
#define TQ_ASSERT_WIDTHS(id, name, bits, residual, ...)                                            \
    TQ_STATIC_ASSERT(TQ_##id < TQ_TQ2 || ((uint64_t)TQ_CODE_WIDTHS >> (bits) & 1));                \
    TQ_STATIC_ASSERT((residual) == 0 || (TQ_CODE_WIDTHS >> (residual) & 1));
TQ_FORMAT_TABLE(TQ_ASSERT_WIDTHS)

#define TQ_ASSERT_KIND(bits, kind, ...)                                                            \
    TQ_STATIC_ASSERT((TQ_CODE_##kind <= TQ_CODE_CODEBOOK) == ((bits) <= TQ_CODEBOOK_BITS));
TQ_CODE_TABLE(TQ_ASSERT_KIND)

/* NOLINTEND(bugprone-macro-parentheses) */

#endif
