/* Reading the nodes of the host's graph. */
#ifndef PLUGIN_NODES_H
#define PLUGIN_NODES_H

#include "tensors.h"

/* FLASH_ATTN_EXT. A slice is a run of queries with a mask of its own, and often a stream too. */
typedef struct attention_node {
    const tensor *queries; /* [slices][query_heads][tokens][key_dim] */
    const tensor *keys;    /* [streams][kv_heads][cells][key_dim] */
    const tensor *mask;    /* [slices][1][tokens][columns], float16 */
    const tensor *sinks;   /* optional: a logit for each query head */
    const tensor *table;   /* optional, [slices][columns]: the cell of each column of the mask */
    int64_t slices, tokens, query_heads, kv_heads, key_dim, value_dim;
    int64_t cells; /* the host leaves out the free cells at the end of a stream */
    float scale, alibi_bias, softcap;
} attention_node;

attention_node read_attention(const tensor *node);
int64_t stream_of_slice(const attention_node *node, int64_t slice);

/* The layer, if the node is attention on its rows in a way that we serve; otherwise NULL. */
layer *layer_attended_by(const tensor *node);
/* The side, if the node stores whole rows at cells that are known before the graph runs. */
side *side_written_by(const tensor *node);
/* The side, if the node turns every cell's keys in place, by shifts that are known beforehand. */
side *side_shifted_by(const tensor *node);
/* The node whose src[1] lists the step's tokens that get logits, or -1. */
int find_choice_of_outputs(const host_graph *graph);
/* Every side that a node reads or writes, once each. Gives their number. */
int sides_touched_by(const tensor *node, side *sides[HOST_SOURCES + 1]);

/* From the nodes that lead to the queries. */
tq_rope rope_of(const tensor *queries);

#define HIDDEN 0xFC00 /* a mask's -infinity */

static inline const uint16_t *mask_row(const attention_node *node, int64_t slice, int64_t token) {
    const tensor *mask = node->mask;
    return (const uint16_t *)((const char *)mask->data + slice % mask->ne[3] * mask->nb[3] +
                              token * mask->nb[1]);
}

#endif
