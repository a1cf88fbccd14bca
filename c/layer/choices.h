/* The ways in which a cache's options let it store a head of a sealed page. */
#ifndef TQ_LAYER_CHOICES_H
#define TQ_LAYER_CHOICES_H

#include "cache/runs.h"

/* The formats of the profile or the options, before the guard has widened anything. */
tq_stored_head tq_narrowest_head(const tq_cache_options *options, int64_t head);
/* That and each wider choice, in order. Returns how many there are. */
int tq_list_choices(const tq_cache_options *options, int64_t head, bool is_tiled,
                    tq_stored_head choices[TQ_FORMATS]);

#endif
