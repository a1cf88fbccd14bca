/* A paged layer's insides. It holds no tokens: only what a batch in an engine's pools must know. */
#ifndef TQ_PAGED_LAYER_H
#define TQ_PAGED_LAYER_H

#include "layer/setup.h"

struct tq_paged_layer {
    tq_cache_setup *setup;
    tq_paged_sizes sizes;
    tq_buffer backend_heads;
    tq_buffer no_rows; /* the starts and the length of an idle request */
    tq_paged_head heads[];
};

#endif
