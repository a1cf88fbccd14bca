/* Saved state, which the host reads and writes as the bytes of a tensor. */
#ifndef PLUGIN_STATE_H
#define PLUGIN_STATE_H

#include "layer.h"

void read_bytes(side *s, int64_t offset, int64_t bytes, uint8_t *to);
/* With no `from`, `filler` is written. */
void write_bytes(side *s, int64_t offset, int64_t bytes, const uint8_t *from, uint8_t filler);

#endif
