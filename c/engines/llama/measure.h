/* Measuring a model's profile, by having the host run it once with an exact cache. */
#ifndef PLUGIN_MEASURE_H
#define PLUGIN_MEASURE_H

#include <turboquant.h>

#include "host/host.h"

/* Writes the file that TURBOQUANT_LLAMA_PROFILE names, or says why it cannot and gives false. */
bool measure_model(host_device *device, const char *path);
/* Whether this thread is within measure_model. */
bool is_measuring(void);
/* For the graph's nodes of attention, in order, when their inputs are ready. */
tq_status measure_attention(host_graph *graph, int index, tq_error *error);

#endif
