/* Running the host's graph. Its nodes go unchanged into a graph of ours, for ggml's CPU back end,
 * but for attention on a compressed layer. Nodes of ours stand in for that, and surround any other
 * that needs a sealed page's rows. So our kernels get ggml's threads and its barriers. */
#ifndef PLUGIN_GRAPH_H
#define PLUGIN_GRAPH_H

#include "attention.h"

enum ggml_status run_graph(host_backend *cpu, host_graph *graph, attention_calls *calls);

#endif
