/* Between the rows and the codes of one side of page p of a compressed layer. */
#ifndef PLUGIN_SEALING_H
#define PLUGIN_SEALING_H

#include "layer.h"

/* After a failure the codes are of no use. */
bool encode_rows(const side *s, int64_t p);
/* Writes float16 rows, laid out as in the tensor. */
void decode_rows(const side *s, int64_t p, int64_t first, int64_t count, uint8_t *to);
void copy_codes(const side *s, int64_t from, int64_t to);

#endif
