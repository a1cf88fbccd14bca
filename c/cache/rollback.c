/* Taking tokens back: committing part of a draft, and truncating. */
#include "cache/decode.h"
#include "cache/edit.h"

/* Replaces the last run, a sealed page, by its first rows, decoded. The page is kept for its codes.
 */
static tq_status reopen_last_page(tq_edit *edit, int64_t tokens, tq_error *error) {
    tq_run_list *list = &edit->next.list;
    tq_run *page = list->runs[list->count - 1];
    tq_list_set_cut_page(edit->setup, list, tq_run_hold(page));
    edit->next.kept_rows = tokens;

    tq_run *exact = NULL;
    TQ_TRY(tq_run_create_exact(edit->setup, TQ_PAGE_TOKENS, &exact, error));
    tq_list_replace(edit->setup, list, list->count - 1, exact);
    return tq_decode_tokens(edit->cache, edit->next.window_start, tokens,
                            tq_run_rows(edit->options, exact, 0), true, &edit->launch, error);
}

static tq_status cut(tq_edit *edit, int64_t length, tq_error *error) {
    const tq_cache_options *options = edit->options;
    tq_cache_state *next = &edit->next;
    const int64_t start = tq_run_start(options, length);
    const bool cuts_sealed_page = length > start && tq_is_sealed(options, next, length);
    const int64_t runs = tq_runs_between(options, next->first_held, length);
    if (runs < next->list.count || cuts_sealed_page) {
        TQ_TRY(tq_edit_own_list(edit, error));
        tq_list_keep(edit->setup, &next->list, 0, runs);
        if (length <= next->window_start) {
            tq_edit_move_window(edit, tq_max(start, options->sink_tokens));
        }
    }
    next->drafted = tq_max(0, next->drafted - (next->length - length));
    next->length = length;
    next->first_held = tq_min(next->first_held, length);
    next->kept_rows = tq_min(next->kept_rows, tq_max(length - next->window_start, 0));
    return cuts_sealed_page ? reopen_last_page(edit, length - start, error) : TQ_OK;
}

/* No token is left whose query was learned from. */
static tq_status forget_queries(tq_edit *edit, tq_error *error) {
    edit->next.observed = 0;
    edit->next.live_sums = !edit->cache->state.live_sums;
    return tq_clear_sums(edit->cache, edit->next.live_sums, edit->launch.stream, error);
}

static tq_status finish(tq_edit *edit, tq_status status, tq_error *error) {
    if (edit->next.drafted == 0 && !tq_context_is_gpu(edit->context)) {
        edit->next.draft_queries = (tq_buffer){0};
    }
    return tq_edit_end(edit, status == TQ_OK ? tq_edit_publish(edit, error) : status);
}

/* Does for the drafted tokens, edge by edge, what their steps left undone. */
static tq_status accept_drafts(tq_edit *edit, tq_error *error) {
    tq_cache_state *next = &edit->next;
    const int64_t head_bytes = tq_row_bytes(TQ_FORMAT_F32, edit->options->key_dim);
    const int64_t token_bytes = next->draft_heads * head_bytes;
    const int64_t first = next->length - next->drafted;
    while (next->drafted > 0) {
        const int64_t position = next->length - next->drafted;
        const int64_t count = tq_edit_tokens_to_edge(edit, position, next->drafted);
        if (next->draft_heads > 0) {
            const tq_rows queries = {next->draft_queries.data + (position - first) * token_bytes,
                                     count * token_bytes, TQ_FORMAT_F32, token_bytes, head_bytes};
            tq_append_args work = {.observe = {.query_heads = next->draft_heads,
                                               .query_count = count,
                                               .queries = queries}};
            TQ_TRY(tq_edit_take_in(edit, &work, position, error));
        }
        next->drafted -= count;
        TQ_TRY(tq_edit_settle(edit, error));
    }
    return TQ_OK;
}

tq_status tq_cache_commit(tq_cache *cache, int64_t accepted, const tq_launch *launch,
                          tq_error *error) {
    tq_edit edit;
    TQ_TRY(tq_edit_begin(&edit, cache, launch, error));
    const int64_t drafted = cache->state.drafted;
    if (accepted < 0 || accepted > drafted) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "cannot accept %lld of %lld drafted tokens",
                       (long long)accepted, (long long)drafted);
    }
    tq_status status = cut(&edit, cache->state.length - drafted + accepted, error);
    if (status == TQ_OK) status = accept_drafts(&edit, error);
    return finish(&edit, status, error);
}

tq_status tq_cache_truncate(tq_cache *cache, int64_t length, const tq_launch *launch,
                            tq_error *error) {
    tq_edit edit;
    TQ_TRY(tq_edit_begin(&edit, cache, launch, error));
    const tq_cache_state *state = &cache->state;
    if (length < 0 || length > state->length) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "cannot keep %lld of the cache's %lld tokens",
                       (long long)length, (long long)state->length);
    }
    if (length > 0 && tq_first_visible(edit.options, length) < state->first_held) {
        return TQ_FAIL(error, TQ_ERROR_STATE,
                       "cannot go back to %lld tokens: the sliding window has freed those before "
                       "%lld, so keep at least %lld, or none",
                       (long long)length, (long long)state->first_held,
                       (long long)(state->first_held + edit.options->sliding_window - 1));
    }
    tq_status status = cut(&edit, length, error);
    if (status == TQ_OK && length <= edit.options->sink_tokens)
        status = forget_queries(&edit, error);
    return finish(&edit, status, error);
}

static bool seals_without_loss(const tq_cache_options *options) {
    const tq_format keys = options->key_format;
    const tq_format values = options->value_format;
    return !options->profile && (keys == TQ_FORMAT_F32 || keys == options->window_format) &&
           (values == TQ_FORMAT_F32 || values == options->window_format);
}

int64_t tq_cache_resume_length(const tq_cache *cache, int64_t length) {
    if (!cache || length < 0) return 0;
    const tq_cache_options *options = &cache->setup->options;
    const tq_cache_state *state = &cache->state;
    const int64_t compressed_end = state->window_start + state->kept_rows;
    const int64_t cooled = tq_cooled_end(options, length);
    if (compressed_end <= tq_max(cooled, state->first_held) || seals_without_loss(options)) {
        return length;
    }
    return tq_min(length, cooled);
}
