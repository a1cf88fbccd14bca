#include "cache/rounds.h"

#include "cache/seal.h"
#include "format/sequences.h"
#include "gpu/describe.h"
#include "layer/values.h"

/* A round holds its tokens exact, and attention's scratch a float32 copy of their output. */
#define ROUND_TOKENS 4096

/* One step's part in a round. */
typedef struct share {
    tq_step *step;
    int64_t first; /* of the step's tokens */
    int64_t position;
    int64_t window_start;
    int64_t first_seal;
    tq_run_list cooling; /* the exact rows of the pages that it seals */
} share;

typedef struct shared_round {
    share *shares;
    tq_sequence *sequences;
    int32_t count;
    int32_t culprit;
    bool defers; /* storing and sealing, from the walk to the launches */
} shared_round;

bool tq_takes_rounds(const tq_step *step) {
    const tq_edit *edit = &step->edit;
    const tq_run_list *list = &edit->cache->state.list;
    const bool has_row_pages =
        list->first_tiled > 0 || (list->cut_page && !list->cut_page->is_tiled);
    return edit->context->backend->batch && tq_seals_tiled_pages(edit->options) && !has_row_pages &&
           (step->kind != TQ_STEP_STORE || edit->options->profile);
}

static bool is_like(const tq_cache_options *a, const tq_cache_options *b) {
    return a->kv_heads == b->kv_heads && a->key_dim == b->key_dim && a->value_dim == b->value_dim &&
           a->seed == b->seed && a->softcap == b->softcap &&
           a->sliding_window == b->sliding_window &&
           tq_value_limit(a, a->key_format) == tq_value_limit(b, b->key_format) &&
           tq_value_limit(a, a->value_format) == tq_value_limit(b, b->value_format);
}

bool tq_can_share_rounds(const tq_step *a, const tq_step *b) {
    return is_like(a->edit.options, b->edit.options) &&
           a->edit.setup->scale == b->edit.setup->scale &&
           a->args.query_heads == b->args.query_heads &&
           a->args.queries.format == b->args.queries.format &&
           a->args.output.format == b->args.output.format;
}

/* ---- Walking the pieces -------------------------------------------------------------------- */

static tq_status cool_oldest(share *own, bool defers, tq_error *error) {
    tq_edit *edit = &own->step->edit;
    if (own->cooling.count == 0) own->first_seal = edit->next.length;
    tq_run *exact = tq_run_at(edit->options, &edit->next, edit->next.window_start);
    TQ_TRY(tq_list_push(edit->setup, &own->cooling, tq_run_hold(exact), error));
    return tq_edit_seal_oldest(edit, defers, error);
}

/* What a sliding window frees has to stay until attention is done. That would change the guard's
 * choices, and count against max_bytes. */
static bool may_free_late(const tq_cache_options *options) {
    return options->sliding_window == 0 || (options->profile && options->max_bytes == 0);
}

/* A batch has a page due every TQ_PAGE tokens. The many that are due at min_tokens therefore end
 * the share, and are left to tq_edit_settle. */
static tq_status walk_pieces(share *own, int64_t end, bool defers, tq_error *error) {
    tq_step *step = own->step;
    tq_edit *edit = &step->edit;
    for (bool is_last = false; !is_last;) {
        const int64_t count = tq_min(tq_step_next_piece(step), end - step->done);
        TQ_TRY((defers ? tq_step_reserve : tq_step_store)(step, count, error));
        step->done += count;
        TQ_TRY(tq_edit_check_size(edit, error));
        const tq_cache_state *next = &edit->next;
        const int64_t cooled =
            tq_cooled_end(edit->options, next->length - next->drafted) - next->window_start;
        is_last = step->done == end || next->length == edit->options->min_tokens ||
                  !may_free_late(edit->options);
        if (cooled == TQ_PAGE && (defers || !is_last)) TQ_TRY(cool_oldest(own, defers, error));
        if (!is_last) TQ_TRY(tq_step_poll(step, error));
    }
    return TQ_OK;
}

static tq_status take_share(share *own, int64_t most, bool defers, tq_error *error) {
    tq_step *step = own->step;
    tq_edit *edit = &step->edit;
    const int64_t end = tq_min(step->args.count, step->done + most);
    own->first = step->done;
    own->position = edit->next.length;
    own->window_start = edit->next.window_start;
    if (step->kind == TQ_STEP_ATTEND) {
        own->position -= step->args.count - step->done;
        step->done = end;
    } else {
        TQ_TRY(walk_pieces(own, end, defers, error));
    }
    TQ_TRY(tq_list_publish(edit->setup, &own->cooling, edit->launch.stream, error));
    return tq_edit_publish(edit, error);
}

/* ---- Describing ---------------------------------------------------------------------------- */

static const tq_kernel_page *table_of(const tq_edit *edit, const tq_run_list *list, int64_t index) {
    return list->count ? (const void *)tq_list_tiled_table(edit->options, list, index) : NULL;
}

static void describe_memory(const share *own, tq_sequence *to) {
    const tq_edit *edit = &own->step->edit;
    const tq_cache_options *options = edit->options;
    const tq_cache_state *state = &edit->next;
    const bool has_sinks = state->first_held < tq_min(options->sink_tokens, state->length);
    if (has_sinks) {
        const tq_kv_rows rows = tq_run_rows(options, state->list.runs[0], 0);
        to->sink_keys = tq_describe_output(rows.keys);
        to->sink_values = tq_describe_output(rows.values);
        to->sinks.end = (int)tq_tokens_from(options, state, 0);
    }
    to->tiled.begin = (int)tq_max(state->first_held, options->sink_tokens);
    to->tiled.end = (int)tq_max(to->tiled.begin, state->length);
    to->pages = table_of(edit, &state->list, has_sinks);
    to->cooling = table_of(edit, &own->cooling, 0);
    to->due.begin = (int)((own->window_start - to->tiled.begin) / TQ_PAGE);
    to->due.end = to->due.begin + (int)own->cooling.count;
    to->first_seal = (int32_t)own->first_seal;
}

static tq_sequence describe_share(const share *own, int32_t start) {
    const tq_step *step = own->step;
    const tq_step_args *args = &step->args;
    tq_sequence to = {.position = own->position,
                      .count = (int32_t)(step->done - own->first),
                      .lse_stride = (int32_t)args->count,
                      .start = start};
    if (step->kind != TQ_STEP_ATTEND) {
        to.keys = tq_rows_from(tq_describe_rows(args->keys), own->first);
        to.values = tq_rows_from(tq_describe_rows(args->values), own->first);
    }
    if (step->kind != TQ_STEP_STORE) {
        to.queries = tq_rows_from(tq_describe_rows(args->queries), own->first);
        to.output = tq_rows_from(tq_describe_output(args->output), own->first);
        to.lse = args->lse ? args->lse + own->first : NULL;
        to.sink_logits = (const void *)step->edit.setup->sink_logits.data;
    }
    describe_memory(own, &to);
    return to;
}

static tq_batch describe_round(const shared_round *self) {
    const tq_step *step = self->shares[0].step;
    const tq_cache_options *options = step->edit.options;
    tq_batch batch = {.requests = self->count,
                      .most_pages = 1,
                      .kv_heads = (int32_t)options->kv_heads,
                      .group = (int32_t)(step->args.query_heads / options->kv_heads),
                      .key_dim = (int32_t)options->key_dim,
                      .value_dim = (int32_t)options->value_dim,
                      .key_limit = tq_value_limit(options, options->key_format),
                      .value_limit = tq_value_limit(options, options->value_format),
                      .causal = true,
                      .sliding_window = (int32_t)options->sliding_window,
                      .scale = step->edit.setup->scale,
                      .softcap = options->softcap};
    batch.key_rotation = batch.value_rotation = tq_describe_rotation(step->edit.setup->rotation);
    for (int32_t i = 0; i < self->count; i++) {
        self->sequences[i] = describe_share(&self->shares[i], batch.tokens);
        batch.tokens += self->sequences[i].count;
        batch.most_pages =
            (int32_t)tq_max(batch.most_pages, self->shares[i].step->edit.next.list.count);
    }
    batch.first = self->sequences[0];
    batch.host_sequences = self->sequences;
    return batch;
}

/* ---- Launching ----------------------------------------------------------------------------- */

/* The first step lends its launch, and the memory that all share. */
static tq_status launch_round(const shared_round *self, tq_error *error) {
    tq_edit *edit = &self->shares[0].step->edit;
    const tq_step_kind kind = self->shares[0].step->kind;
    const tq_backend *backend = edit->context->backend;
    void *device = edit->context->device;
    tq_batch batch = describe_round(self);
    if (self->count > 1) {
        const int64_t bytes = self->count * (int64_t)sizeof *self->sequences;
        TQ_TRY(
            tq_buffer_reserve_in_order(edit->context, &edit->order, &edit->staging, bytes, error));
        TQ_TRY(tq_buffer_upload(edit->context, &edit->staging, self->sequences, bytes,
                                edit->launch.stream, error));
        batch.sequences = (const void *)edit->staging.data;
    }
    if (self->defers && kind != TQ_STEP_ATTEND) {
        TQ_TRY(backend->batch(device, TQ_BATCH_APPEND, &batch, &edit->launch, error));
        bool seals = false;
        for (int32_t i = 0; i < self->count; i++) seals |= self->shares[i].cooling.count > 0;
        if (seals) TQ_TRY(backend->batch(device, TQ_BATCH_SEAL, &batch, &edit->launch, error));
    }
    if (kind == TQ_STEP_STORE) return TQ_OK;
    tq_launch launch;
    TQ_TRY(
        tq_edit_find_scratch(edit, backend->batch_scratch_bytes(device, &batch), &launch, error));
    return backend->batch(device, TQ_BATCH_ATTEND, &batch, &launch, error);
}

static tq_status take_shares(shared_round *self, tq_error *error) {
    const int64_t most = tq_max(ROUND_TOKENS / self->count, TQ_PAGE);
    for (self->culprit = 0; self->culprit < self->count; self->culprit++) {
        share *own = &self->shares[self->culprit];
        const tq_status status = take_share(own, most, self->defers, error);
        if (status == TQ_ERROR_VALUE) {
            const tq_step *step = own->step;
            tq_step_explain(step, step->done, tq_step_next_piece(step), error);
        }
        TQ_TRY(status);
    }
    return TQ_OK;
}

static tq_status run_round(shared_round *self, tq_error *error) {
    TQ_TRY(take_shares(self, error));
    const tq_status status = launch_round(self, error);
    self->culprit = self->count == 1 ? 0 : -1;
    for (int32_t i = 0; status == TQ_ERROR_VALUE && i < self->count; i++) {
        const share *own = &self->shares[i];
        if (!tq_step_explain(own->step, own->first, own->step->done - own->first, error)) continue;
        self->culprit = i;
        break;
    }
    TQ_TRY(status);
    for (self->culprit = 0; self->culprit < self->count; self->culprit++) {
        TQ_TRY(tq_step_settle(self->shares[self->culprit].step, error));
    }
    return TQ_OK;
}

static tq_status take_round(shared_round self, tq_step *const *steps, int32_t *culprit,
                            tq_error *error) {
    for (int32_t i = 0; i < self.count; i++) {
        self.shares[i] = (share){.step = steps[i]};
        /* The guard, and a page that was cut, need the rows of a page when they come to it. */
        self.defers &= steps[i]->edit.options->profile && !steps[i]->edit.next.list.cut_page;
    }
    const tq_status status = run_round(&self, error);
    for (int32_t i = 0; i < self.count; i++) {
        tq_list_release(steps[i]->edit.setup, &self.shares[i].cooling);
    }
    *culprit = self.culprit;
    return status;
}

tq_status tq_take_round(tq_step *const *steps, int32_t count, int32_t *culprit, tq_error *error) {
    if (count == 1) {
        share own;
        tq_sequence sequence;
        return take_round((shared_round){&own, &sequence, 1, 0, true}, steps, culprit, error);
    }
    *culprit = -1;
    const int64_t bytes = count * (int64_t)(sizeof(share) + sizeof(tq_sequence));
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(steps[0]->edit.context, bytes, &memory, error));
    share *shares = memory;
    const shared_round self = {shares, (void *)(shares + count), count, 0, true};
    const tq_status status = take_round(self, steps, culprit, error);
    tq_host_free(steps[0]->edit.context, memory, bytes);
    return status;
}
