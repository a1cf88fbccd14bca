#include "layer/choices.h"

#include <math.h>
#include <string.h>

#include "format/energies.h"

static uint8_t stored_as(const tq_cache_options *options, tq_format profiled) {
    return (uint8_t)(tq_format_is_quantized(profiled) ? profiled : options->window_format);
}

tq_page tq_narrowest_page(const tq_cache_options *options, int64_t head) {
    if (!options->profile) {
        return (tq_page){.key_format = (uint8_t)options->key_format,
                         .value_format = (uint8_t)options->value_format};
    }
    const tq_head_profile *profile = &options->profile->heads[head];
    return (tq_page){.key_format = stored_as(options, profile->key_format),
                     .value_format = stored_as(options, profile->value_format)};
}

int tq_list_choices(const tq_cache_options *options, int64_t head, tq_page choices[TQ_FORMATS]) {
    const bool widens = tq_is_guarded(options) && options->max_logit_error < INFINITY;
    tq_page next = tq_narrowest_page(options, head);
    for (int count = 1;; count++) {
        choices[count - 1] = next;
        if (!widens || !tq_is_quantized(next.key_format)) return count;
        next.key_format = (uint8_t)tq_wider_format(next.key_format, (int)options->window_format);
    }
}

/* With a profile, sealing predicts nothing, so that it need not wait. But the scales of a page's
 * keys tell how large they were. */
tq_status tq_predict_logit_error(tq_context *context, const tq_cache_options *options, int64_t head,
                                 const void *page, float *logit_error, tq_error *error) {
    const tq_page formats = tq_narrowest_page(options, head);
    const int format = formats.key_format;
    const int dim = (int)options->key_dim;
    const char *keys =
        (const char *)page + tq_side_bytes(formats.value_format, (int)options->value_dim);
    double squared = 0.0;
    for (int block = 0; tq_is_quantized(format) && block < tq_block_count(dim); block++) {
        const char *stored = keys + tq_tiled_part_of(tq_bits(format), dim, block).scales;
        uint16_t scales[TQ_PAGE];
        if (context) {
            TQ_TRY(tq_memory_copy(context, scales, stored, sizeof scales, TQ_COPY_FROM_BACKEND,
                                  NULL, error));
        } else {
            memcpy(scales, stored, sizeof scales);
        }
        squared +=
            tq_squared_error_from_scales(format, tq_block_size(dim, block * TQ_BLOCK), scales);
    }
    const double gain = options->profile->heads[head].query_gain;
    *logit_error = (float)fmin(sqrt(squared) * gain, tq_largest_value(TQ_F32));
    return TQ_OK;
}
