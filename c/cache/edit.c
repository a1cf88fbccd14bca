#include "cache/edit.h"

tq_status tq_edit_begin(tq_edit *edit, tq_cache *cache, const tq_launch *launch, tq_error *error) {
    tq_launch checked;
    TQ_TRY(tq_import_cache_call(cache, &checked, launch, error));
    *edit = (tq_edit){.cache = cache,
                      .setup = cache->setup,
                      .options = &cache->setup->options,
                      .context = cache->context,
                      .launch = checked,
                      .next = cache->state};
    tq_order_admit(&edit->order, checked.stream);
    tq_order_admit(&cache->setup->order, checked.stream);
    return TQ_OK;
}

tq_status tq_edit_own_list(tq_edit *edit, tq_error *error) {
    if (edit->owns_list) return TQ_OK;
    TQ_TRY(tq_list_clone(edit->setup, &edit->cache->state.list, &edit->next.list, error));
    edit->owns_list = true;
    return TQ_OK;
}

tq_status tq_edit_publish(tq_edit *edit, tq_error *error) {
    TQ_TRY(tq_edit_check_size(edit, error));
    return tq_list_publish(edit->setup, &edit->next.list, edit->launch.stream, error);
}

tq_status tq_edit_check_size(const tq_edit *edit, tq_error *error) {
    const int64_t limit = edit->options->max_bytes;
    const bool may_have_grown = edit->next.list.table_is_stale || edit->next.drafted > 0;
    const int64_t bytes = limit && may_have_grown ? tq_size_of(edit->cache, &edit->next).bytes : 0;
    if (bytes <= limit) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_MEMORY,
                   "with %lld tokens the cache would hold %lld bytes, and max_bytes is %lld",
                   (long long)edit->next.length, (long long)bytes, (long long)limit);
}

tq_status tq_edit_end(tq_edit *edit, tq_status status) {
    tq_cache *cache = edit->cache;
    tq_context *context = cache->context;
    tq_cache_state unused = edit->next;
    if (status == TQ_OK) {
        unused = cache->state;
        cache->state = edit->next;
    }
    if (edit->owns_list) tq_list_release(edit->setup, &unused.list);
    if (unused.draft_queries.data != cache->state.draft_queries.data) {
        tq_buffer_release(context, &unused.draft_queries);
    }
    if (status == TQ_OK && edit->keeps_scratch && edit->scratch.data) {
        tq_buffer_release(context, &cache->scratch);
        cache->scratch = edit->scratch;
    } else {
        tq_buffer_release(context, &edit->scratch);
    }
    tq_buffer_release(context, &edit->sequences);
    return status;
}

tq_status tq_edit_copy(const tq_edit *edit, void *to, const void *from, int64_t bytes,
                       tq_error *error) {
    return tq_memory_copy(edit->context, to, from, bytes, TQ_COPY_WITHIN_BACKEND,
                          edit->launch.stream, error);
}

tq_status tq_edit_find_scratch(tq_edit *edit, int64_t bytes, tq_launch *launch, tq_error *error) {
    *launch = edit->launch;
    if (launch->scratch && launch->scratch_bytes >= bytes) return TQ_OK;
    tq_buffer *scratch = &edit->cache->scratch;
    if (scratch->bytes < bytes) {
        scratch = &edit->scratch;
        const tq_stream_order *order = edit->keeps_scratch ? &edit->setup->order : &edit->order;
        TQ_TRY(tq_buffer_reserve_in_order(edit->context, order, scratch, bytes, error));
    }
    launch->scratch = scratch->data;
    launch->scratch_bytes = scratch->bytes;
    return TQ_OK;
}

void tq_edit_move_window(tq_edit *edit, int64_t start) {
    edit->next.window_start = start;
    edit->next.kept_rows = 0;
    tq_list_set_cut_page(edit->setup, &edit->next.list, NULL);
}

int64_t tq_edit_tokens_to_edge(const tq_edit *edit, int64_t position, int64_t count) {
    const tq_cache_options *options = edit->options;
    const int64_t page = (edit->next.window_start - options->sink_tokens) / TQ_PAGE;
    const int64_t due = tq_due_length(tq_schedule_of(options), page);
    return tq_min(count, tq_min(due, tq_run_end(options, position)) - position);
}

tq_status tq_edit_take_in(tq_edit *edit, tq_append_args *work, int64_t position, tq_error *error) {
    const tq_cache *cache = edit->cache;
    const int idle = !cache->state.live_sums;
    tq_observe_args *observe = &work->observe;
    observe->size = sizeof *observe;
    observe->kv_heads = edit->options->kv_heads;
    observe->key_dim = edit->options->key_dim;
    observe->scale = cache->setup->scale;
    observe->query_sums = tq_cache_sums(cache, idle);
    work->previous_sums = tq_cache_sums(cache, edit->next.live_sums);
    TQ_TRY(edit->context->backend->append(edit->context->device, work, &edit->launch, error));

    /* The sink tokens' queries have been checked like any others, but their sums are dropped. */
    if (observe->query_count > 0 && position >= edit->options->sink_tokens) {
        edit->next.live_sums = idle;
        edit->next.observed += observe->query_count * (observe->query_heads / observe->kv_heads);
    }
    return TQ_OK;
}
