/* Centring and balancing: the steps of "Sealing and decoding" in docs/format.md that take one
 * value. A back end supplies only the sums, in that page's order. */
#ifndef TQ_FORMAT_BALANCE_H
#define TQ_FORMAT_BALANCE_H

#include "format/arithmetic.h"

#define TQ_QUERY_RANGE 30 /* queries count from 2^-30 to 2^30 */

/* What one scaled query value adds to its channel's sum. */
TQ_SHARED float tq_query_energy(float scaled) {
    const float magnitude = tq_float_of(tq_magnitude(scaled));
    if (magnitude < tq_power_of_two(-TQ_QUERY_RANGE)) return 0.0f;
    const float clamped = tq_saturate(magnitude, tq_power_of_two(TQ_QUERY_RANGE));
    return clamped * clamped;
}

TQ_SHARED float tq_centre(float key, float mean) { return tq_flush(tq_flush(key) - mean); }

/* What a row of values counts for in its page's mean. A `length` is a row's sum of magnitudes.
 * Models park their attention on tokens whose values are near zero, and those would err the most
 * about a plain mean. Shares are multiples of 2^-16, so their total is exact in any order. */
TQ_SHARED float tq_weight_in_mean(float length, float shortest) {
    const float ratio = length > shortest ? tq_divide(shortest, length) : 1.0f;
    const float bounded = ratio > 1.0f / 16 ? ratio : 1.0f / 16;
    const float square = bounded * bounded;
    return (square * square + 128.0f) - 128.0f;
}

TQ_SHARED float tq_term_of_mean(float value, float weight) {
    return tq_flush(tq_flush(value) * weight);
}

/* From a key to what its page quantizes, and back. */
TQ_SHARED float tq_condition_key(float key, float mean, float balance) {
    return tq_flush(tq_divide(tq_centre(key, mean), balance));
}

TQ_SHARED float tq_restore_key(float stored, float mean, float balance) {
    return tq_flush(mean + tq_flush(balance * stored));
}

#endif
