#include "cache/seal.h"

#include <math.h>

#include "api/guard.h"
#include "backend/describe.h"
#include "layer/choices.h"

/* ---- Without a profile ---- */

typedef tq_status head_judge(const tq_edit *edit, const tq_guard *guard, int64_t head,
                             tq_stored_head *stored, tq_error *error);

static tq_status judge_heads(tq_edit *edit, const tq_run *exact, head_judge *judge, tq_run *page,
                             tq_error *error) {
    const tq_cache_options *options = edit->options;
    TQ_TRY(tq_check_fault(edit->context, &edit->launch, error));
    tq_guard guard = {.context = edit->context,
                      .launch = &edit->launch,
                      .order = &edit->order,
                      .kv_heads = options->kv_heads,
                      .dim = (int)options->key_dim,
                      .keys = tq_readable(tq_run_rows(options, exact, 0).keys),
                      .query_sums = tq_cache_sums(edit->cache, edit->next.live_sums),
                      .observed = edit->next.observed,
                      .scale = edit->setup->scale,
                      .rope = options->rope,
                      .narrowest = (int)options->key_format,
                      .max_logit_error = options->max_logit_error};
    tq_status status = tq_guard_open(&guard, error);
    for (int64_t head = 0; status == TQ_OK && head < options->kv_heads; head++) {
        status = judge(edit, &guard, head, &page->heads[head], error);
    }
    return tq_guard_close(&guard, status);
}

static tq_status judge_new(const tq_edit *edit, const tq_guard *guard, int64_t head,
                           tq_stored_head *stored, tq_error *error) {
    const tq_run *previous = tq_run_before(edit->options, &edit->next, edit->next.window_start);
    tq_balance *shared = previous ? previous->heads[head].balance : NULL;
    const tq_verdict verdict = tq_guard_new_page(guard, head, shared ? shared->factors : NULL);
    stored->key_format = (uint8_t)verdict.format;
    stored->logit_error = verdict.logit_error;
    if (!tq_is_quantized(verdict.format)) return TQ_OK;
    stored->guessed = guard->observed < TQ_ENOUGH_QUERIES;
    if (!verdict.keeps_balance) {
        return tq_balance_create(edit->setup, guard->halves, edit->launch.stream, &stored->balance,
                                 error);
    }
    stored->balance = tq_balance_hold(shared);
    return TQ_OK;
}

static tq_status fetch_key_means(const tq_edit *edit, int64_t head, uint16_t *means,
                                 tq_error *error) {
    const int dim = (int)edit->options->key_dim;
    const tq_page page = tq_page_of(edit->setup, edit->next.list.cut_page, head);
    const tq_side keys = tq_view_of(&page, dim, edit->options->value_dim).keys;
    for (int first = 0; first < dim; first += TQ_BLOCK) {
        const int64_t bytes = tq_row_bytes(TQ_FORMAT_BF16, tq_min(dim - first, TQ_BLOCK));
        TQ_TRY(tq_memory_copy(edit->context, means + first,
                              tq_means_of(keys, dim, first / TQ_BLOCK), bytes, TQ_COPY_FROM_BACKEND,
                              edit->launch.stream, error));
    }
    return TQ_OK;
}

/* Keys that would err too much about the cut page's means cannot widen without losing their codes,
 * and so become exact. */
static tq_status judge_refilled(const tq_edit *edit, const tq_guard *guard, int64_t head,
                                tq_stored_head *stored, tq_error *error) {
    if (!stored->balance) return TQ_OK;
    TQ_TRY(fetch_key_means(edit, head, guard->halves, error));
    const float predicted =
        tq_guard_refill(guard, head, stored->key_format, stored->balance->factors);
    if (predicted > guard->max_logit_error) {
        stored->key_format = (uint8_t)edit->options->window_format;
        tq_balance_release(edit->setup, stored->balance);
        stored->balance = NULL;
    } else {
        stored->logit_error = fmaxf(stored->logit_error, predicted);
        stored->guessed |= guard->observed < TQ_ENOUGH_QUERIES;
    }
    return TQ_OK;
}

/* ---- Sealing ---- */

/* Compresses the rows from `first` on. */
static tq_status write_rows(tq_edit *edit, const tq_run *exact, const tq_run *page, int64_t first,
                            int means, tq_error *error) {
    const tq_cache_options *options = edit->options;
    const int64_t bytes = options->kv_heads * (int64_t)sizeof(tq_page);
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(edit->context, bytes, &memory, error));
    tq_page *pages = memory;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        pages[head] = tq_page_of(edit->setup, page, head);
    }
    const tq_kv_rows rows = tq_run_rows(options, exact, first);
    const tq_seal_tiled_args args = {.size = sizeof args,
                                     .kv_heads = options->kv_heads,
                                     .key_dim = options->key_dim,
                                     .value_dim = options->value_dim,
                                     .pages = pages,
                                     .rotation = edit->setup->rotation,
                                     .first = first,
                                     .count = TQ_PAGE - first,
                                     .keys = tq_readable(rows.keys),
                                     .values = tq_readable(rows.values)};
    const tq_status status = edit->context->backend->seal_tiled(edit->context->device, &args, means,
                                                                &edit->launch, error);
    tq_host_free(edit->context, pages, bytes);
    return status;
}

tq_status tq_allocate_sealed_run(tq_edit *edit, const tq_run *exact, tq_run *page,
                                 tq_error *error) {
    const tq_cache_options *options = edit->options;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        const tq_page narrowest = tq_narrowest_page(options, head);
        page->heads[head].key_format = narrowest.key_format;
        page->heads[head].value_format = narrowest.value_format;
    }
    if (tq_is_guarded(options)) TQ_TRY(judge_heads(edit, exact, judge_new, page, error));
    return tq_run_allocate(edit->setup, page, error);
}

/* Keys that have become exact start from the window's rows instead. */
static tq_status copy_cut_head(tq_edit *edit, const tq_run *exact, const tq_run *page, int64_t head,
                               tq_error *error) {
    const tq_cache_options *options = edit->options;
    const tq_stored_head *from = &edit->next.list.cut_page->heads[head];
    const tq_stored_head *to = &page->heads[head];
    const int64_t keys_at = tq_side_bytes(to->value_format, (int)options->value_dim);
    const char *keys = from->data + keys_at;
    if (to->key_format != from->key_format) {
        const tq_mutable_rows rows = tq_run_rows(options, exact, 0).keys;
        keys = (const char *)rows.data + head * rows.head_stride;
    }
    TQ_TRY(tq_edit_copy(edit, to->data, from->data, keys_at, error));
    return tq_edit_copy(edit, to->data + keys_at, keys,
                        tq_side_bytes(to->key_format, (int)options->key_dim), error);
}

static tq_status seal_refilled(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error) {
    const tq_cache_options *options = edit->options;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        page->heads[head] = edit->next.list.cut_page->heads[head];
        tq_balance_hold(page->heads[head].balance);
    }
    if (tq_is_guarded(options)) TQ_TRY(judge_heads(edit, exact, judge_refilled, page, error));
    TQ_TRY(tq_run_allocate(edit->setup, page, error));
    for (int64_t head = 0; head < options->kv_heads; head++) {
        TQ_TRY(copy_cut_head(edit, exact, page, head, error));
    }
    return write_rows(edit, exact, page, edit->next.kept_rows, TQ_KEPT_MEANS, error);
}

tq_status tq_seal_run(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error) {
    if (edit->next.list.cut_page) return seal_refilled(edit, exact, page, error);
    TQ_TRY(tq_allocate_sealed_run(edit, exact, page, error));
    const int means = edit->options->condition_keys ? TQ_FRESH_MEANS : TQ_ZERO_MEANS;
    return write_rows(edit, exact, page, 0, means, error);
}
