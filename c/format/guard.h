/* The guard: keys climb a ladder of formats while the predicted error of a logit is too large. The
 * ladder is a column of TQ_FORMAT_TABLE. */
#ifndef TQ_FORMAT_GUARD_H
#define TQ_FORMAT_GUARD_H

#include "format/arithmetic.h"

#define TQ_LADDER_ENTRY(id, name, bits, residual, error, wider) format == TQ_##id ? (int)TQ_##wider:

/* The step after a quantized format. Past the widest comes `exact`, the input's float format. */
TQ_SHARED int tq_wider_format(int format, int exact) {
    /* NOLINTNEXTLINE(bugprone-branch-clone): formats share steps */
    const int wider = TQ_FORMAT_TABLE(TQ_LADDER_ENTRY) TQ_EXACT;
    return wider == TQ_EXACT ? exact : wider;
}

/* Of a logit, for keys with this spread. It is 0 for a float format. */
TQ_SHARED float tq_predicted_error(int format, float spread) {
    const float largest = tq_largest_value(TQ_F32);
    return tq_flush(tq_sqrt(tq_squared_error(format)) * (spread < largest ? spread : largest));
}

/* The first format from `format` on whose predicted error is small enough. */
TQ_SHARED int tq_narrowest_safe_format(int format, int exact, float spread, float max_logit_error) {
    while (tq_is_quantized(format) && tq_predicted_error(format, spread) > max_logit_error) {
        format = tq_wider_format(format, exact);
    }
    return format;
}

#endif
