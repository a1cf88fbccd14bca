/* What never changes in a cache, and is shared with its forks. */
#ifndef TQ_LAYER_SETUP_H
#define TQ_LAYER_SETUP_H

#include <stdatomic.h>

#include "api/buffer.h"
#include "layer/options.h"

typedef struct tq_cache_setup {
    atomic_llong holders;
    tq_context *context;
    tq_cache_options options; /* its pointers lead to `profile` and into `arrays` */
    tq_layer_profile profile;
    float scale; /* never 0 */
    tq_rotation *rotation;
    tq_buffer sink_logits; /* copies in back-end memory */
    tq_buffer balances;
    tq_stream_order order; /* of the runs and tables of a cache and its forks; this alone changes */
    float arrays[];
} tq_cache_setup;

/* `options` have been checked. Even after a failure, release what was created. */
tq_status tq_setup_create(tq_context *context, const tq_cache_options *options,
                          tq_cache_setup **created, tq_error *error);
void tq_setup_release(tq_cache_setup *setup);
int64_t tq_setup_bytes(const tq_cache_options *options);

#endif
