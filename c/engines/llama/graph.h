/* Running the host's graph. Its nodes go unchanged into a graph of ours, for ggml's CPU back end,
 * but for attention on a compressed layer. Nodes of ours stand in for that, and surround any other
 * that needs a sealed page's rows. So our kernels get ggml's threads and its barriers. */
#ifndef PLUGIN_GRAPH_H
#define PLUGIN_GRAPH_H

#include "attention.h"

#define MOST_CACHES 8 /* of a context: one with sliding windows has two */

/* What lasts from one graph of a context to the next. */
typedef struct engine {
    host_backend *cpu;
    attention_calls calls;
    history *stepping[MOST_CACHES]; /* they have yet to learn the step's outputs */
    int stepping_count;
} engine;

enum ggml_status run_graph(engine *e, host_graph *graph);

#endif
