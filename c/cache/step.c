#include "cache/step.h"

#include "cache/rounds.h"
#include "layer/values.h"

#define DECODE_TOKENS 16 /* a GPU keeps the scratch of a call this short for the next one */

/* ---- Checks -------------------------------------------------------------------------------- */

static tq_status import_queries(tq_step *step, tq_error *error) {
    const tq_cache_options *options = step->edit.options;
    tq_step_args *args = &step->args;
    if (step->kind == TQ_STEP_STORE && !args->queries.data) {
        args->query_heads = 0;
        return TQ_OK;
    }
    TQ_TRY(tq_check_heads(args->query_heads, options->kv_heads, error));
    const tq_shape shape = {args->query_heads, args->count, options->key_dim};
    return tq_import_rows(step->edit.context, &args->queries, shape, TQ_NEED_FLOAT, "queries",
                          error);
}

static tq_status check_drafts(const tq_step *step, tq_error *error) {
    const tq_cache_state *state = &step->edit.next;
    if (state->drafted == 0) return TQ_OK;
    if (!step->args.draft) {
        return TQ_FAIL(error, TQ_ERROR_STATE, "%lld drafted tokens await a commit",
                       (long long)state->drafted);
    }
    if (step->args.count == 0 || step->edit.options->profile) return TQ_OK;
    if (step->args.query_heads == state->draft_heads) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_STATE,
                   "this draft has %lld query heads, but those that await a commit have %lld",
                   (long long)step->args.query_heads, (long long)state->draft_heads);
}

static tq_status import_tokens(tq_step *step, tq_error *error) {
    const tq_edit *edit = &step->edit;
    tq_step_args *args = &step->args;
    TQ_TRY(check_drafts(step, error));
    if (args->count > TQ_MAX_TOKENS - edit->next.length) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "%lld more tokens would take the cache's %lld past the limit of %d",
                       (long long)args->count, (long long)edit->next.length, TQ_MAX_TOKENS);
    }
    tq_shape shape = {edit->options->kv_heads, args->count, edit->options->key_dim};
    TQ_TRY(tq_import_rows(edit->context, &args->keys, shape, TQ_NEED_FLOAT, "keys", error));
    shape.dim = edit->options->value_dim;
    return tq_import_rows(edit->context, &args->values, shape, TQ_NEED_FLOAT, "values", error);
}

static tq_status import_output(tq_step *step, tq_error *error) {
    const tq_cache_options *options = step->edit.options;
    tq_step_args *args = &step->args;
    if (options->sink_logit_count > 0 && options->sink_logit_count != args->query_heads) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "there are %lld query heads, but the cache has %lld sink_logits",
                       (long long)args->query_heads, (long long)options->sink_logit_count);
    }
    const tq_shape shape = {args->query_heads, args->count, options->value_dim};
    return tq_import_mutable_rows(step->edit.context, &args->output, shape, TQ_NEED_FLOAT, "output",
                                  error);
}

static tq_status check_reach(const tq_step *step, tq_error *error) {
    const tq_cache_state *state = &step->edit.next;
    const int64_t needed = tq_first_visible(step->edit.options, state->length - step->args.count);
    if (step->args.count == 0 || needed >= state->first_held) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_STATE,
                   "the first of %lld queries would see token %lld, but the sliding window has "
                   "freed the tokens before %lld",
                   (long long)step->args.count, (long long)needed, (long long)state->first_held);
}

tq_status tq_step_begin(tq_step *step, tq_cache *cache, tq_step_kind kind, const tq_step_args *args,
                        const tq_launch *launch, tq_error *error) {
    step->kind = kind;
    step->done = 0;
    TQ_TRY(tq_edit_begin(&step->edit, cache, launch, error));
    TQ_TRY(tq_import_struct(&step->args, sizeof step->args, args, "args", error));
    TQ_TRY(tq_check_range(step->args.count, 0, TQ_MAX_TOKENS, "count", error));
    step->edit.keeps_scratch =
        tq_context_is_gpu(cache->context) && step->args.count <= DECODE_TOKENS;
    TQ_TRY(import_queries(step, error));
    if (kind != TQ_STEP_STORE) TQ_TRY(import_output(step, error));
    return kind == TQ_STEP_ATTEND ? check_reach(step, error) : import_tokens(step, error);
}

/* ---- Storing ------------------------------------------------------------------------------- */

static tq_rows rows_from(tq_rows rows, int64_t first) {
    rows.data = (const char *)rows.data + first * rows.row_stride;
    return rows;
}

/* Whether nothing but this edit and its own cache holds the run at the end of the sequence. */
static bool may_write(const tq_edit *edit, const tq_run *run) {
    const bool held_twice =
        edit->owns_list && run == tq_run_at(edit->options, &edit->cache->state, edit->next.length);
    return tq_run_holders(run) == 1 + held_twice;
}

static tq_status unshare(tq_edit *edit, const tq_run *shared, tq_error *error) {
    tq_run *copy = NULL;
    TQ_TRY(tq_run_create_exact(edit->setup, shared->tokens, &copy, error));
    tq_status status =
        tq_edit_copy(edit, copy->memory.data, shared->memory.data, shared->memory.bytes, error);
    /* Once it is let go, the run's last holder may write to it from another stream. */
    if (status == TQ_OK) status = tq_synchronize(edit->context, edit->launch.stream, error);
    if (status != TQ_OK) {
        tq_run_release(edit->setup, copy);
        return status;
    }
    tq_run_list *list = &edit->next.list;
    tq_list_replace(edit->setup, list, list->count - 1, copy);
    return TQ_OK;
}

/* Leaves a run at the end of the list that the next token may be written to. */
static tq_status make_room(tq_edit *edit, tq_error *error) {
    const int64_t position = edit->next.length;
    tq_run *run = tq_run_at(edit->options, &edit->next, position);
    if (run && may_write(edit, run)) return TQ_OK;
    TQ_TRY(tq_edit_own_list(edit, error));
    if (run) return unshare(edit, run, error);
    const int64_t tokens = tq_run_end(edit->options, position) - position;
    TQ_TRY(tq_run_create_exact(edit->setup, tokens, &run, error));
    return tq_list_push(edit->setup, &edit->next.list, run, error);
}

/* A commit has to learn from the accepted tokens' queries, so a draft keeps them. Its first piece
 * makes room for all. */
static tq_status keep_draft_queries(tq_step *step, int64_t count, tq_error *error) {
    tq_edit *edit = &step->edit;
    const tq_step_args *args = &step->args;
    edit->next.draft_heads = args->query_heads;
    if (args->query_heads == 0) return TQ_OK;

    const int64_t head_bytes = tq_row_bytes(TQ_FORMAT_F32, edit->options->key_dim);
    const int64_t token_bytes = args->query_heads * head_bytes;
    const int64_t kept = edit->next.drafted * token_bytes;
    const int64_t added = (args->count - step->done) * token_bytes;
    const tq_buffer earlier = edit->next.draft_queries;
    if (earlier.bytes < kept + added) {
        tq_buffer larger = {0};
        TQ_TRY(tq_buffer_reserve(edit->context, &larger, 2 * kept + added, error));
        edit->next.draft_queries = larger;
        TQ_TRY(tq_edit_copy(edit, larger.data, earlier.data, kept, error));
    }
    const tq_mutable_rows to = {edit->next.draft_queries.data + kept, added, TQ_FORMAT_F32,
                                token_bytes, head_bytes};
    tq_append_args work = {
        .transfers = {{rows_from(args->queries, step->done), to, args->query_heads, count,
                       edit->options->key_dim, TQ_INFINITY_BITS, TQ_FAULT_QUERY, TQ_FAULT_QUERY}}};
    return tq_edit_take_in(edit, &work, edit->next.length, error);
}

static void count_tokens(tq_step *step, int64_t count) {
    step->edit.next.length += count;
    if (step->args.draft) step->edit.next.drafted += count;
}

tq_status tq_step_reserve(tq_step *step, int64_t count, tq_error *error) {
    TQ_TRY(make_room(&step->edit, error));
    count_tokens(step, count);
    return TQ_OK;
}

tq_status tq_step_store(tq_step *step, int64_t count, tq_error *error) {
    tq_edit *edit = &step->edit;
    const tq_step_args *args = &step->args;
    const int64_t position = edit->next.length;
    const bool learns = !edit->options->profile;
    if (learns && args->draft) TQ_TRY(keep_draft_queries(step, count, error));
    TQ_TRY(make_room(edit, error));

    const tq_kv_rows to =
        tq_run_rows(edit->options, tq_run_at(edit->options, &edit->next, position),
                    position - tq_run_start(edit->options, position));
    tq_append_args work = tq_window_transfers(edit->options, rows_from(args->keys, step->done),
                                              rows_from(args->values, step->done), to, count);
    if (learns && !args->draft && args->query_heads > 0) {
        work.observe = (tq_observe_args){.query_heads = args->query_heads,
                                         .query_count = count,
                                         .queries = rows_from(args->queries, step->done)};
    }
    TQ_TRY(tq_edit_take_in(edit, &work, position, error));
    count_tokens(step, count);
    return TQ_OK;
}

/* ---- Attending ----------------------------------------------------------------------------- */

/* The sink tokens and any row pages are segments. The tiled pages, sealed or exact, follow them. */
static void point_at_tokens(const tq_edit *edit, tq_segment segments[2], tq_attention_args *args) {
    const tq_cache_options *options = edit->options;
    const tq_cache_state *state = &edit->next;
    const tq_run_list *list = &state->list;
    int64_t index = 0;
    int64_t position = state->first_held;
    args->segments = segments;
    if (position < tq_min(options->sink_tokens, state->length)) {
        const tq_kv_rows rows = tq_run_rows(options, list->runs[index++], 0);
        position = tq_tokens_from(options, state, 0);
        segments[args->segment_count++] = (tq_segment){
            .count = position, .keys = tq_readable(rows.keys), .values = tq_readable(rows.values)};
    }
    if (index < list->first_tiled) {
        const int64_t count =
            tq_min((list->first_tiled - index) * TQ_PAGE_TOKENS, state->length - position);
        segments[args->segment_count++] = (tq_segment){
            .position = position, .count = count, .pages = tq_list_row_pages(options, list, index)};
        position += count;
        index = list->first_tiled;
    }
    if (position < state->length) {
        args->tiled = (tq_tiled_segment){position, state->length - position,
                                         tq_list_tiled_table(options, list, index)};
    }
}

static tq_status run_attention(tq_edit *edit, const tq_attention_args *args, tq_error *error) {
    tq_context *context = edit->context;
    const int64_t bytes =
        context->backend->attention_scratch_bytes(context->device, args, &edit->launch);
    tq_launch launch;
    TQ_TRY(tq_edit_find_scratch(edit, bytes, &launch, error));
    return tq_attend(context, args, &launch, error);
}

/* A piece's lse rows are shorter than the call's, so they go through the staging buffer. */
static tq_status run_with_staged_lse(tq_step *step, tq_attention_args *args, tq_error *error) {
    tq_edit *edit = &step->edit;
    const int64_t bytes = args->query_count * (int64_t)sizeof(float);
    TQ_TRY(tq_buffer_reserve(edit->context, &edit->staging, args->query_heads * bytes, error));
    args->lse = (float *)(void *)edit->staging.data;
    TQ_TRY(run_attention(edit, args, error));
    for (int64_t head = 0; head < args->query_heads; head++) {
        TQ_TRY(tq_edit_copy(edit, step->args.lse + head * step->args.count + step->done,
                            edit->staging.data + head * bytes, bytes, error));
    }
    return TQ_OK;
}

static tq_status attend(tq_step *step, int64_t position, int64_t count, tq_error *error) {
    tq_edit *edit = &step->edit;
    const tq_cache_setup *setup = edit->setup;
    TQ_TRY(tq_edit_publish(edit, error));
    tq_segment segments[2];
    tq_attention_args args = {
        .size = sizeof args,
        .query_heads = step->args.query_heads,
        .kv_heads = setup->options.kv_heads,
        .query_count = count,
        .key_dim = setup->options.key_dim,
        .value_dim = setup->options.value_dim,
        .queries = rows_from(step->args.queries, step->done),
        .query_position = position,
        .key_rotation = setup->rotation,
        .value_rotation = setup->rotation,
        .output = step->args.output,
        .lse = step->args.lse,
        .scale = setup->scale,
        .softcap = setup->options.softcap,
        .causal = true,
        .sliding_window = setup->options.sliding_window,
        .sink_logits = (const float *)(const void *)setup->sink_logits.data,
    };
    point_at_tokens(edit, segments, &args);
    args.output.data = (char *)args.output.data + step->done * args.output.row_stride;
    if (args.lse && count < step->args.count) return run_with_staged_lse(step, &args, error);
    return run_attention(edit, &args, error);
}

/* ---- Steps --------------------------------------------------------------------------------- */

int64_t tq_step_next_piece(const tq_step *step) {
    const tq_edit *edit = &step->edit;
    const int64_t left = tq_min(step->args.count - step->done, TQ_PAGE_TOKENS);
    if (step->kind == TQ_STEP_ATTEND) return left;
    const int64_t position = edit->next.length;
    if (!step->args.draft) return tq_edit_piece(edit, position, left);
    return tq_min(left, tq_run_end(edit->options, position) - position);
}

static tq_status take_piece(tq_step *step, int64_t count, tq_error *error) {
    const int64_t length = step->edit.next.length;
    if (step->kind == TQ_STEP_ATTEND) {
        return attend(step, length - step->args.count + step->done, count, error);
    }
    TQ_TRY(tq_step_store(step, count, error));
    return step->kind == TQ_STEP_WHOLE ? attend(step, length, count, error) : TQ_OK;
}

bool tq_step_explain(const tq_step *step, int64_t first, int64_t count, tq_error *error) {
    const tq_edit *edit = &step->edit;
    tq_step_args read = step->args;
    if (step->kind == TQ_STEP_ATTEND) read.keys.data = read.values.data = NULL;
    return tq_explain_bad_value(edit->context, edit->options, &read, first, count,
                                edit->launch.stream, error);
}

tq_status tq_step_settle(tq_step *step, tq_error *error) {
    TQ_TRY(tq_edit_settle(&step->edit, error));
    return tq_step_is_done(step) ? tq_edit_publish(&step->edit, error) : TQ_OK;
}

tq_status tq_step_advance(tq_step *step, tq_error *error) {
    if (tq_takes_rounds(step)) return tq_take_round(&step, 1, &(int32_t){0}, error);
    const int64_t count = tq_step_next_piece(step);
    const tq_status status = take_piece(step, count, error);
    if (status == TQ_ERROR_VALUE) tq_step_explain(step, step->done, count, error);
    TQ_TRY(status);
    step->done += count;
    return tq_step_settle(step, error);
}

tq_status tq_step_poll(const tq_step *step, tq_error *error) {
    const tq_step_args *args = &step->args;
    if (step->done == 0 || !args->should_stop || !args->should_stop(args->user)) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_INTERRUPTED,
                   "stopped after %lld of %lld tokens; the cache is as it was",
                   (long long)step->done, (long long)args->count);
}

static tq_status run_step(tq_cache *cache, tq_step_kind kind, const tq_step_args *args,
                          const tq_launch *launch, tq_error *error) {
    tq_step step;
    TQ_TRY(tq_step_begin(&step, cache, kind, args, launch, error));
    tq_status status = TQ_OK;
    while (status == TQ_OK && !tq_step_is_done(&step)) {
        status = tq_step_poll(&step, error);
        if (status == TQ_OK) status = tq_step_advance(&step, error);
    }
    return tq_edit_end(&step.edit, status);
}

tq_status tq_cache_step(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                        tq_error *error) {
    return run_step(cache, TQ_STEP_WHOLE, args, launch, error);
}

tq_status tq_cache_append(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                          tq_error *error) {
    return run_step(cache, TQ_STEP_STORE, args, launch, error);
}

tq_status tq_cache_attend(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                          tq_error *error) {
    return run_step(cache, TQ_STEP_ATTEND, args, launch, error);
}
