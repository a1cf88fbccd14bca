/* What a cache holds. */
#include <math.h>

#include "cache/cache.h"
#include "layer/choices.h"

int64_t tq_cache_length(const tq_cache *cache) { return cache ? cache->state.length : 0; }

tq_status tq_cache_get_options(const tq_cache *cache, tq_cache_options *options, tq_error *error) {
    TQ_TRY(tq_check_pointer(cache, "cache", error));
    return tq_export_struct(options, &cache->setup->options, sizeof *options, "options", error);
}

tq_status tq_cache_get_info(const tq_cache *cache, tq_cache_info *info, tq_error *error) {
    TQ_TRY(tq_check_pointer(cache, "cache", error));
    const tq_cache_state *state = &cache->state;
    const tq_cache_size size = tq_size_of(cache, state);
    const tq_cache_info found = {.length = state->length,
                                 .drafted = state->drafted,
                                 .first_held = state->first_held,
                                 .bytes = size.bytes,
                                 .shared_bytes = size.shared_bytes};
    return tq_export_struct(info, &found, sizeof found, "info", error);
}

tq_status tq_cache_report(const tq_cache *cache, int64_t head, tq_head_report *report,
                          tq_error *error) {
    TQ_TRY(tq_check_pointer(cache, "cache", error));
    const tq_cache_options *options = &cache->setup->options;
    const tq_layer_profile *profile = options->profile;
    const tq_cache_state *state = &cache->state;
    TQ_TRY(tq_check_range(head, 0, options->kv_heads - 1, "head", error));
    const float limit = profile ? profile->max_logit_error : options->max_logit_error;
    tq_head_report found = {0};
    double total_error = 0;
    int64_t sealed = 0;
    for (int64_t start = state->first_held; start < state->length;
         start = tq_run_end(options, start)) {
        const tq_run *run = tq_run_at(options, state, start);
        found.bytes += tq_run_head_bytes(options, run, head);
        if (!tq_is_sealed(options, state, start)) continue;
        const tq_stored_head *page = &run->heads[head];
        float logit_error = page->logit_error;
        if (profile) {
            TQ_TRY(tq_predict_logit_error(cache->context, options, head, page->data, &logit_error,
                                          error));
        }
        found.key_pages[page->key_format]++;
        found.value_pages[page->value_format]++;
        found.pages_over_limit += logit_error > limit;
        found.guessed_pages += page->guessed;
        found.max_logit_error = fmaxf(found.max_logit_error, logit_error);
        total_error += (double)logit_error;
        sealed++;
    }
    if (sealed > 0) found.mean_logit_error = (float)(total_error / (double)sealed);
    return tq_export_struct(report, &found, sizeof found, "report", error);
}
