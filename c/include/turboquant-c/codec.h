/* Rows of floats to blocks and back, and dot products with blocks. */
#ifndef TURBOQUANT_CODEC_H
#define TURBOQUANT_CODEC_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These three calls give the same bits on every back end and with any number of threads. */

typedef struct tq_codec_args {
    uint32_t size;
    int64_t count; /* rows */
    int64_t dim;
    tq_rows input;
    tq_mutable_rows output;
    const tq_rotation *rotation;
    tq_scale scale; /* read by tq_quantize alone */
} tq_codec_args;

/* Float rows to blocks. Refuses NaN, infinity, and a row whose scale would overflow float32. */
TQ_API tq_status tq_quantize(tq_context *context, const tq_codec_args *args,
                             const tq_launch *launch, tq_error *error);
/* Blocks to float rows. Refuses a scale that is not finite. A value beyond the range of the output
 * format becomes the largest that it holds. */
TQ_API tq_status tq_dequantize(tq_context *context, const tq_codec_args *args,
                               const tq_launch *launch, tq_error *error);

typedef struct tq_dot_args {
    uint32_t size;
    int64_t query_count;
    int64_t key_count;
    int64_t dim;
    tq_rows queries;        /* a float format */
    tq_rows keys;           /* blocks */
    tq_mutable_rows scores; /* query_count rows of key_count float32 values */
    const tq_rotation *rotation;
} tq_dot_args;

/* Every query's dot product with every key, without decoding the keys. To rank by it, quantize with
 * TQ_SCALE_UNBIASED. It meets the accuracy bound of tq_attend. */
TQ_API tq_status tq_dot(tq_context *context, const tq_dot_args *args, const tq_launch *launch,
                        tq_error *error);

#ifdef __cplusplus
}
#endif

#endif
