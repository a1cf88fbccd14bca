#include "cache/guard.h"
#include "cache/seal.h"
#include "layer/choices.h"

static bool is_guarded(const tq_cache_options *options) {
    return !options->profile && tq_format_is_quantized(options->key_format);
}

/* Compresses the rows from `first` on: about the page's stored means, unless that is all. */
static tq_status write_rows(tq_edit *edit, const tq_run *exact, const tq_run *page, int64_t first,
                            tq_error *error) {
    const tq_cache_options *options = edit->options;
    tq_tiled_page *pages = NULL;
    TQ_TRY(tq_list_tiled_pages(edit->setup, page, &pages, error));
    const tq_kv_rows rows = tq_run_rows(options, exact, first);
    const tq_seal_tiled_args args = {.size = sizeof args,
                                     .kv_heads = options->kv_heads,
                                     .key_dim = options->key_dim,
                                     .value_dim = options->value_dim,
                                     .pages = pages,
                                     .rotation = edit->setup->rotation,
                                     .first = first,
                                     .keys = tq_readable(rows.keys),
                                     .values = tq_readable(rows.values)};
    const tq_status status = (first == 0 ? tq_seal_tiled : tq_replace_tiled_rows)(
        edit->context, &args, &edit->launch, error);
    tq_free_tiled_pages(edit->setup, pages);
    return status;
}

tq_status tq_allocate_tiles(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error) {
    const tq_cache_options *options = edit->options;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        page->heads[head] = tq_narrowest_head(options, head);
    }
    if (is_guarded(options)) {
        const tq_run *previous = tq_run_before(options, &edit->next, edit->next.window_start);
        TQ_TRY(tq_guard_new_page(edit, exact, previous, page, error));
    }
    return tq_run_allocate(edit->setup, page, error);
}

/* Keys that have become exact start from the window's rows instead. */
static tq_status copy_cut_head(tq_edit *edit, const tq_run *exact, const tq_run *page, int64_t head,
                               tq_error *error) {
    const tq_cache_options *options = edit->options;
    const tq_stored_head *from = &edit->next.list.cut_page->heads[head];
    const tq_stored_head *to = &page->heads[head];
    const int64_t keys_at = tq_tiled_side_bytes(to->value_format, (int)options->value_dim);
    const char *keys = from->data + keys_at;
    if (to->key_format != from->key_format) {
        const tq_mutable_rows rows = tq_run_rows(options, exact, 0).keys;
        keys = (const char *)rows.data + head * rows.head_stride;
    }
    TQ_TRY(tq_edit_copy(edit, to->data, from->data, keys_at, error));
    return tq_edit_copy(edit, to->data + keys_at, keys,
                        tq_tiled_side_bytes(to->key_format, (int)options->key_dim), error);
}

static tq_status seal_refilled(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error) {
    const tq_cache_options *options = edit->options;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        page->heads[head] = edit->next.list.cut_page->heads[head];
        tq_balance_hold(page->heads[head].balance);
    }
    if (is_guarded(options)) TQ_TRY(tq_guard_refilled_page(edit, exact, page, error));
    TQ_TRY(tq_run_allocate(edit->setup, page, error));
    for (int64_t head = 0; head < options->kv_heads; head++) {
        TQ_TRY(copy_cut_head(edit, exact, page, head, error));
    }
    return write_rows(edit, exact, page, edit->next.kept_rows, error);
}

tq_status tq_seal_as_tiles(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error) {
    if (edit->next.list.cut_page) return seal_refilled(edit, exact, page, error);
    TQ_TRY(tq_allocate_tiles(edit, exact, page, error));
    return write_rows(edit, exact, page, 0, error);
}
