/* The device's memory: caches, and also compute buffers and recurrent state. */
#ifndef PLUGIN_BUFFER_H
#define PLUGIN_BUFFER_H

#include "tensors.h"
#include "widths.h"

void describe_buffer_types(host_device *device);

widths *widths_for(const tensor *side_tensor);
/* Says what has become of the cache that holds this tensor, the first time. */
void announce_cache(const tensor *t);

#endif
