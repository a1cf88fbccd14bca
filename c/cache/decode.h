/* Turning a cache's tokens back into floats, for a caller or for a cut. */
#ifndef TQ_CACHE_DECODE_H
#define TQ_CACHE_DECODE_H

#include "cache/cache.h"

/* Decodes `count` tokens from the position `first` on. With `for_window`, a value that the cache
 * would refuse becomes the largest that it takes. */
tq_status tq_decode_tokens(const tq_cache *cache, int64_t first, int64_t count, tq_kv_rows rows,
                           bool for_window, const tq_launch *launch, tq_error *error);

#endif
