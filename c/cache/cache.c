/* Creating, forking and destroying a cache. */
#include "cache/cache.h"

#include <string.h>

#include "backend/describe.h"

tq_status tq_import_cache_call(const tq_cache *cache, tq_launch *to, const tq_launch *from,
                               tq_error *error) {
    TQ_TRY(tq_check_pointer(cache, "cache", error));
    TQ_TRY(tq_import_launch(cache->context, to, from, error));
    if (to->phase == TQ_PHASE_ALL) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                   "launch->phase is for stateless and paged calls, not a cache's");
}

void tq_describe_tokens(const tq_cache_options *options, const tq_cache_state *state,
                        tq_sequence *sequence) {
    const bool has_sinks = state->first_held < tq_min(options->sink_tokens, state->length);
    if (has_sinks) {
        const tq_kv_rows rows = tq_run_rows(options, state->list.runs[0], 0);
        sequence->sink_keys = tq_describe_output(rows.keys);
        sequence->sink_values = tq_describe_output(rows.values);
        sequence->sinks.end = (int)tq_tokens_from(options, state, 0);
    }
    const int64_t first_page = tq_max(state->first_held, options->sink_tokens);
    sequence->tiled = (tq_interval){(int)first_page, (int)tq_max(first_page, state->length)};
    sequence->pages = tq_list_table(options, &state->list, has_sinks);
    sequence->due.begin = sequence->due.end = (int)((state->window_start - first_page) / TQ_PAGE);
}

tq_status tq_check_fault(tq_context *context, const tq_launch *launch, tq_error *error) {
    if (!launch->fault || !tq_context_is_gpu(context)) return TQ_OK;
    uint64_t fault = 0;
    TQ_TRY(tq_memory_copy(context, &fault, launch->fault, sizeof fault, TQ_COPY_FROM_BACKEND,
                          launch->stream, error));
    return tq_fault_status(fault, error);
}

tq_status tq_clear_sums(const tq_cache *cache, int half, void *stream, tq_error *error) {
    const int64_t bytes = cache->query_sums.bytes / 2;
    if (bytes == 0) return TQ_OK;
    void *zeros = NULL;
    TQ_TRY(tq_host_allocate(cache->context, bytes, &zeros, error));
    memset(zeros, 0, (size_t)bytes);
    const tq_status status = tq_memory_copy(cache->context, tq_cache_sums(cache, half), zeros,
                                            bytes, TQ_COPY_TO_BACKEND, stream, error);
    tq_host_free(cache->context, zeros, bytes);
    return status;
}

void tq_cache_destroy(tq_cache *cache) {
    if (!cache) return;
    tq_context *context = cache->context;
    if (cache->setup) {
        tq_order_suspend(&cache->setup->order);
        tq_list_release(cache->setup, &cache->state.list);
        tq_buffer_release(context, &cache->scratch);
        tq_order_resume(&cache->setup->order);
    }
    tq_buffer_release(context, &cache->state.draft_queries);
    tq_buffer_release(context, &cache->query_sums);
    tq_setup_release(cache->setup);
    tq_host_free(context, cache, sizeof *cache);
}

/* The functions below fill in a cache that tq_cache_destroy can undo at any point. */

static tq_status allocate_cache(tq_context *context, tq_cache **cache, tq_error *error) {
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(context, sizeof **cache, &memory, error));
    *cache = memory;
    **cache = (tq_cache){.context = context};
    return TQ_OK;
}

static tq_status hand_over(tq_status status, tq_cache *made, tq_cache **cache) {
    if (status == TQ_OK) {
        *cache = made;
    } else {
        tq_cache_destroy(made);
    }
    return status;
}

static tq_status start_empty(tq_cache *cache, const tq_cache_options *options, tq_error *error) {
    tq_context *context = cache->context;
    TQ_TRY(tq_setup_create(context, options, &cache->setup, error));
    cache->state.window_start = options->sink_tokens;
    TQ_TRY(tq_buffer_reserve(context, &cache->query_sums, 2 * tq_query_sums_bytes(options), error));
    TQ_TRY(tq_clear_sums(cache, 0, NULL, error));
    return tq_synchronize(context, NULL, error); /* the first step may come on any stream */
}

tq_status tq_cache_create(tq_context *context, const tq_cache_options *options, tq_cache **cache,
                          tq_error *error) {
    TQ_TRY(tq_check_pointer((void *)cache, "cache", error));
    *cache = NULL;
    TQ_TRY(tq_check_pointer(context, "context", error));
    tq_cache_options checked;
    tq_layer_profile profile;
    TQ_TRY(tq_import_cache_options(&checked, &profile, options, error));
    tq_cache *made = NULL;
    TQ_TRY(allocate_cache(context, &made, error));
    return hand_over(start_empty(made, &checked, error), made, cache);
}

static tq_status duplicate(tq_context *context, tq_buffer from, tq_buffer *to, void *stream,
                           tq_error *error) {
    TQ_TRY(tq_buffer_reserve(context, to, from.bytes, error));
    return tq_memory_copy(context, to->data, from.data, from.bytes, TQ_COPY_WITHIN_BACKEND, stream,
                          error);
}

static tq_status start_as(tq_cache *fork, const tq_cache *cache, void *stream, tq_error *error) {
    tq_context *context = cache->context;
    fork->setup = cache->setup;
    atomic_fetch_add_explicit(&fork->setup->holders, 1, memory_order_relaxed);

    tq_cache_state *state = &fork->state;
    *state = cache->state;
    state->list = (tq_run_list){0};
    state->draft_queries = (tq_buffer){0};
    TQ_TRY(tq_list_clone(fork->setup, &cache->state.list, &state->list, error));
    TQ_TRY(tq_list_publish(fork->setup, &state->list, stream, error));
    TQ_TRY(duplicate(context, cache->query_sums, &fork->query_sums, stream, error));
    if (state->drafted > 0) {
        TQ_TRY(
            duplicate(context, cache->state.draft_queries, &state->draft_queries, stream, error));
    }
    return tq_synchronize(context, stream, error);
}

tq_status tq_cache_fork(const tq_cache *cache, const tq_launch *launch, tq_cache **fork,
                        tq_error *error) {
    TQ_TRY(tq_check_pointer((void *)fork, "fork", error));
    *fork = NULL;
    tq_launch checked;
    TQ_TRY(tq_import_cache_call(cache, &checked, launch, error));
    tq_cache *made = NULL;
    TQ_TRY(allocate_cache(cache->context, &made, error));
    return hand_over(start_as(made, cache, checked.stream, error), made, fork);
}
