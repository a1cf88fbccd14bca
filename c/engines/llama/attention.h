/* FLASH_ATTN_EXT on a compressed layer, as the phases of tq_attend. */
#ifndef PLUGIN_ATTENTION_H
#define PLUGIN_ATTENTION_H

#include "masks.h"

/* The calls for the node in hand. Start from zeros; its memory serves one node after another. */
typedef struct attention_calls {
    struct slice_call *slices;
    int64_t slice_count;
    void *memory;
    size_t bytes;
} attention_calls;

/* On one thread. It also learns from the node which pages are free, and whose the new cells are. */
tq_status prepare_attention(attention_calls *calls, const tensor *node, layer *l,
                            const sight *sights, int threads, tq_error *error);
/* On every thread, once for each phase. */
tq_status run_attention(const attention_calls *calls, tq_phase phase, int thread, int threads,
                        tq_error *error);

#endif
