/* Which of the host's tensors are ours. */
#ifndef PLUGIN_TENSORS_H
#define PLUGIN_TENSORS_H

#include "host/host.h"
#include "layer.h"

/* The device's buffer type is ordinary memory. A buffer changes to the second type when a layer of
 * ours arrives in it, which keeps the host from reading it by pointer. */
extern host_buffer_type *const plain_type, *const cache_type;

bool is_in_our_memory(const tensor *t);
/* The side that a tensor is, or is a view of; NULL for any other tensor. */
side *side_of(const tensor *t);
/* The layer of a tensor that llama.cpp has named as keys or values of its cache; otherwise -1. */
int64_t cache_layer_of(const tensor *t, int *kind);

#endif
