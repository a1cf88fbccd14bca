/* Which values a cache takes. It refuses at once what it could not seal later. */
#ifndef TQ_LAYER_VALUES_H
#define TQ_LAYER_VALUES_H

#include "layer/options.h"

/* The least tq_magnitude that is refused in rows which will be sealed as `format`. */
uint32_t tq_value_limit(const tq_cache_options *options, tq_format format);

/* The index of the first float in ordinary memory that is NaN or reaches `limit`, or -1. */
int64_t tq_find_bad_value(const void *values, tq_format format, int64_t count, uint32_t limit);
float tq_float_at(const void *values, tq_format format, int64_t index);

/* Moves `count` rows of each head into the window, within its limits. */
tq_append_args tq_window_transfers(const tq_cache_options *options, tq_rows keys, tq_rows values,
                                   tq_kv_rows to, int64_t count);

/* A kernel names a row of those that it was given. After one has refused the step's tokens from
 * `first` on, this rewrites its message in the caller's terms, with the value and the remedy.
 * Returns whether it has found the value. */
bool tq_explain_bad_value(tq_context *context, const tq_cache_options *options,
                          const tq_step_args *step, int64_t first, int64_t count, void *stream,
                          tq_error *error);

#endif
