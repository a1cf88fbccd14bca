/* Sealing, changing and decoding pages whose formats are given: checks, then the back end. */
#include <inttypes.h>

#include "api/checks.h"

int64_t tq_tiled_page_bytes(tq_format key_format, tq_format value_format, int64_t key_dim,
                            int64_t value_dim) {
    if (!tq_is_format((int)key_format) || !tq_is_format((int)value_format) ||
        tq_import_head_dims(key_dim, &value_dim, NULL) != TQ_OK) {
        return 0;
    }
    return tq_side_bytes((int)key_format, (int)key_dim) +
           tq_side_bytes((int)value_format, (int)value_dim);
}

int64_t tq_page_bytes(const tq_page *page, int64_t key_dim, int64_t value_dim) {
    if (!page) return 0;
    const int64_t sides = tq_tiled_page_bytes((tq_format)page->key_format,
                                              (tq_format)page->value_format, key_dim, value_dim);
    return sides > 0 && page->holds_balance ? sides + tq_held_balance_bytes((int)key_dim) : sides;
}

static tq_status check_side(const tq_context *context, int format, const char *name,
                            tq_error *error) {
    TQ_TRY(tq_check_format((tq_format)format, TQ_NEED_ANY, name, error));
    return tq_check_served(context, (tq_format)format, name, error);
}

static tq_status check_page(const tq_context *context, const tq_page *page, tq_error *error) {
    TQ_TRY(tq_check_pointer(page->data, "data", error));
    TQ_TRY(tq_check_alignment(page->data, TQ_PAGE_ALIGNMENT, "data", error));
    TQ_TRY(tq_check_alignment(page->balance, sizeof *page->balance, "balance", error));
    TQ_TRY(check_side(context, page->key_format, "key_format", error));
    return check_side(context, page->value_format, "value_format", error);
}

static tq_status check_pages(const tq_context *context, const tq_page *pages, int64_t kv_heads,
                             tq_error *error) {
    TQ_TRY(tq_check_range(kv_heads, 1, TQ_MAX_HEADS, "kv_heads", error));
    TQ_TRY(tq_check_pointer(pages, "pages", error));
    for (int64_t head = 0; head < kv_heads; head++) {
        TQ_TRY(tq_in_item(check_page(context, &pages[head], error), "pages", head, error));
    }
    return TQ_OK;
}

/* Replaces a count of 0. */
static tq_status import_range(int64_t first, int64_t *count, tq_error *error) {
    TQ_TRY(tq_check_range(first, 0, TQ_PAGE - 1, "first", error));
    TQ_TRY(tq_check_range(*count, 0, TQ_PAGE - first, "count", error));
    if (*count == 0) *count = TQ_PAGE - first;
    return TQ_OK;
}

static tq_status check_some_side(const void *keys, const void *values, tq_error *error) {
    if (keys || values) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "keys.data and values.data are both NULL");
}

static tq_status seal(tq_context *context, const tq_seal_tiled_args *args, int means,
                      const tq_launch *launch, tq_error *error) {
    tq_seal_tiled_args call;
    tq_launch where;
    TQ_TRY(tq_import_call(context, &call, sizeof call, args, &where, launch, error));
    TQ_TRY(check_pages(context, call.pages, call.kv_heads, error));
    TQ_TRY(tq_import_head_dims(call.key_dim, &call.value_dim, error));
    TQ_TRY(tq_import_rotation(context, &call.rotation, error));
    TQ_TRY(import_range(call.first, &call.count, error));
    if (means != TQ_KEPT_MEANS && call.count < TQ_PAGE) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "sealing takes all %d rows, not %" PRId64 "; see tq_replace_tiled_rows",
                       TQ_PAGE, call.count);
    }
    TQ_TRY(check_some_side(call.keys.data, call.values.data, error));
    const tq_shape keys = {call.kv_heads, call.count, call.key_dim};
    const tq_shape values = {call.kv_heads, call.count, call.value_dim};
    if (call.keys.data) {
        TQ_TRY(tq_import_rows(context, &call.keys, keys, TQ_NEED_FLOAT, "keys", error));
    }
    if (call.values.data) {
        TQ_TRY(tq_import_rows(context, &call.values, values, TQ_NEED_FLOAT, "values", error));
    }
    return context->backend->seal_tiled(context->device, &call, means, &where, error);
}

tq_status tq_seal_tiled(tq_context *context, const tq_seal_tiled_args *args,
                        const tq_launch *launch, tq_error *error) {
    return seal(context, args, TQ_FRESH_MEANS, launch, error);
}

tq_status tq_replace_tiled_rows(tq_context *context, const tq_seal_tiled_args *args,
                                const tq_launch *launch, tq_error *error) {
    return seal(context, args, TQ_KEPT_MEANS, launch, error);
}

tq_status tq_decode_tiled(tq_context *context, const tq_decode_tiled_args *args,
                          const tq_launch *launch, tq_error *error) {
    tq_decode_tiled_args call;
    tq_launch where;
    TQ_TRY(tq_import_call(context, &call, sizeof call, args, &where, launch, error));
    TQ_TRY(check_pages(context, call.pages, call.kv_heads, error));
    TQ_TRY(tq_import_head_dims(call.key_dim, &call.value_dim, error));
    TQ_TRY(tq_import_rotation(context, &call.rotation, error));
    TQ_TRY(import_range(call.first, &call.count, error));
    TQ_TRY(check_some_side(call.keys.data, call.values.data, error));
    const tq_shape keys = {call.kv_heads, call.count, call.key_dim};
    const tq_shape values = {call.kv_heads, call.count, call.value_dim};
    if (call.keys.data) {
        TQ_TRY(tq_import_mutable_rows(context, &call.keys, keys, TQ_NEED_FLOAT, "keys", error));
    }
    if (call.values.data) {
        TQ_TRY(
            tq_import_mutable_rows(context, &call.values, values, TQ_NEED_FLOAT, "values", error));
    }
    return context->backend->decode_tiled(context->device, &call, &where, error);
}
