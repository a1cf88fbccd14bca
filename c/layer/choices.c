#include "layer/choices.h"

#include <math.h>

static uint8_t stored_as(const tq_cache_options *options, tq_format profiled) {
    return (uint8_t)(tq_format_is_quantized(profiled) ? profiled : options->window_format);
}

tq_stored_head tq_narrowest_head(const tq_cache_options *options, int64_t head) {
    if (!options->profile) {
        return (tq_stored_head){.key_format = (uint8_t)options->key_format,
                                .value_format = (uint8_t)options->value_format};
    }
    const tq_head_profile *profile = &options->profile->heads[head];
    return (tq_stored_head){.key_format = stored_as(options, profile->key_format),
                            .value_format = stored_as(options, profile->value_format)};
}

int tq_list_choices(const tq_cache_options *options, int64_t head, bool is_tiled,
                    tq_stored_head choices[TQ_FORMATS]) {
    const bool widens = !options->profile && options->max_logit_error < INFINITY;
    tq_stored_head next = tq_narrowest_head(options, head);
    for (int count = 1;; count++) {
        const bool conditioned = options->condition_keys && tq_is_quantized(next.key_format);
        next.conditioned = conditioned && !is_tiled;
        choices[count - 1] = next;
        if (!conditioned || !widens) return count;
        next.key_format = (uint8_t)tq_wider_format(is_tiled ? TQ_FINE_LADDER : TQ_ROW_LADDER,
                                                   next.key_format, (int)options->window_format);
    }
}
