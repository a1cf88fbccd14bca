#include "cache/decode.h"

#include "layer/values.h"
#include "platform/float_mode.h"

#define PAGES_AT_ONCE 64 /* as many as a GPU decodes in one launch */

static tq_transfer conversion(tq_rows from, tq_mutable_rows to, tq_shape shape, int32_t fault) {
    return (tq_transfer){from,  to,   shape.heads, shape.count, shape.dim, TQ_INFINITY_BITS,
                         fault, fault};
}

/* A page's rows of any format to float32, in back-end memory. */
static tq_status expand(const tq_cache *cache, const char *data, tq_format format, int64_t dim,
                        char *floats, int32_t fault, const tq_launch *launch, tq_error *error) {
    tq_context *context = cache->context;
    const int64_t from_stride = tq_row_bytes(format, dim);
    const int64_t to_stride = tq_row_bytes(TQ_FORMAT_F32, dim);
    const int64_t from_bytes = TQ_PAGE_TOKENS * from_stride;
    const int64_t to_bytes = TQ_PAGE_TOKENS * to_stride;
    const tq_codec_args args = {.size = sizeof args,
                                .count = TQ_PAGE_TOKENS,
                                .dim = dim,
                                .input = {data, from_bytes, format, from_stride, from_bytes},
                                .output = {floats, to_bytes, TQ_FORMAT_F32, to_stride, to_bytes},
                                .rotation = cache->setup->rotation};
    if (tq_format_is_quantized(format)) return tq_dequantize(context, &args, launch, error);
    const tq_shape shape = {1, TQ_PAGE_TOKENS, dim};
    const tq_append_args work = {.transfers = {conversion(args.input, args.output, shape, fault)}};
    return context->backend->append(context->device, &work, launch, error);
}

/* `factors` is the page's bfloat16 means, then its balances. Never inlined, so that its arithmetic
 * stays inside the float mode. */
__attribute__((noinline)) static void undo_conditioning(float *keys, int64_t dim,
                                                        const uint16_t *factors) {
    for (float *key = keys; key < keys + TQ_PAGE_TOKENS * dim; key += dim) {
        for (int64_t channel = 0; channel < dim; channel++) {
            key[channel] = tq_restore_key(key[channel], tq_from_bf16(factors[channel]),
                                          tq_from_bf16(factors[dim + channel]));
        }
    }
}

static void saturate(float *values, int64_t count, uint32_t limit) {
    const float largest = tq_float_of(limit - 1);
    for (int64_t i = 0; i < count; i++) values[i] = tq_saturate(values[i], largest);
}

static int64_t floats_bytes(const tq_cache_options *options) {
    return TQ_PAGE_TOKENS * tq_row_bytes(TQ_FORMAT_F32, options->key_dim + options->value_dim);
}

/* Expands a head of a row page into `floats`, still conditioned. */
static tq_status expand_head(const tq_cache *cache, const tq_stored_head *page,
                             const tq_launch *launch, char *floats, tq_error *error) {
    const int key_dim = (int)cache->setup->options.key_dim;
    const int value_dim = (int)cache->setup->options.value_dim;
    TQ_TRY(expand(cache, page->data, page->value_format, value_dim, floats, TQ_FAULT_VALUE, launch,
                  error));
    return expand(cache, page->data + tq_page_keys_offset(page->value_format, value_dim),
                  page->key_format, key_dim, floats + tq_page_keys_offset(TQ_F32, value_dim),
                  TQ_FAULT_KEY, launch, error);
}

/* No kernel undoes a row page's conditioning, or knows the cache's limits, so the head visits
 * `host`. */
static tq_status finish_head(const tq_cache *cache, const tq_stored_head *page, bool for_window,
                             void *stream, char *floats, float *host, tq_error *error) {
    const tq_cache_options *options = &cache->setup->options;
    const int key_dim = (int)options->key_dim;
    const int64_t bytes = floats_bytes(options);
    TQ_TRY(
        tq_memory_copy(cache->context, host, floats, bytes, TQ_COPY_FROM_BACKEND, stream, error));
    float *keys = host + TQ_PAGE_TOKENS * options->value_dim;
    if (page->conditioned) {
        uint16_t factors[2 * TQ_MAX_HEAD_DIM];
        const char *means =
            page->data + tq_page_means_offset(page->key_format, key_dim, page->value_format,
                                              (int)options->value_dim);
        TQ_TRY(tq_memory_copy(cache->context, factors, means, 2 * tq_balance_bytes(options),
                              TQ_COPY_FROM_BACKEND, stream, error));
        const tq_float_mode callers = tq_enter_float_mode();
        undo_conditioning(keys, key_dim, factors);
        tq_leave_float_mode(callers);
    }
    saturate(keys, TQ_PAGE_TOKENS * options->key_dim,
             for_window ? tq_value_limit(options, options->key_format) : TQ_INFINITY_BITS);
    saturate(host, TQ_PAGE_TOKENS * options->value_dim,
             for_window ? tq_value_limit(options, options->value_format) : TQ_INFINITY_BITS);
    return tq_memory_copy(cache->context, floats, host, bytes, TQ_COPY_TO_BACKEND, stream, error);
}

static tq_kv_rows advanced(tq_kv_rows rows, int64_t heads, int64_t tokens) {
    tq_mutable_rows *const sides[] = {&rows.keys, &rows.values};
    for (int side = 0; side < TQ_SIDES; side++) {
        sides[side]->data = (char *)sides[side]->data + heads * sides[side]->head_stride +
                            tokens * sides[side]->row_stride;
    }
    return rows;
}

/* Consecutive tiled pages, and the same rows of each. */
typedef struct page_span {
    const tq_run *runs[PAGES_AT_ONCE];
    int64_t pages;
    int64_t first;
    int64_t count;
} page_span;

/* A head's pages go as the heads of one call, which on a GPU is one launch. */
static tq_status decode_tiled(const tq_cache *cache, const page_span *span, const tq_launch *launch,
                              tq_kv_rows to, tq_error *error) {
    const tq_cache_setup *setup = cache->setup;
    for (int64_t head = 0; head < setup->options.kv_heads; head++) {
        tq_tiled_page pages[PAGES_AT_ONCE];
        for (int64_t page = 0; page < span->pages; page++) {
            pages[page] = tq_tiled_page_of(setup, span->runs[page], head);
        }
        tq_kv_rows rows = advanced(to, head, 0);
        rows.keys.head_stride = span->count * rows.keys.row_stride;
        rows.values.head_stride = span->count * rows.values.row_stride;
        const tq_decode_tiled_args args = {.size = sizeof args,
                                           .kv_heads = span->pages,
                                           .key_dim = setup->options.key_dim,
                                           .value_dim = setup->options.value_dim,
                                           .pages = pages,
                                           .rotation = setup->rotation,
                                           .first = span->first,
                                           .count = span->count,
                                           .keys = rows.keys,
                                           .values = rows.values};
        TQ_TRY(tq_decode_tiled(cache->context, &args, launch, error));
    }
    return TQ_OK;
}

tq_status tq_decode_page(const tq_cache *cache, const tq_run *page, bool for_window,
                         const tq_launch *launch, tq_buffer *staging, tq_kv_rows *rows,
                         tq_error *error) {
    const tq_cache_options *options = &cache->setup->options;
    const int64_t bytes = floats_bytes(options);
    TQ_TRY(tq_buffer_reserve_for_tokens(cache->context, NULL, staging, options->kv_heads * bytes,
                                        error));
    *rows = tq_rows_in(options, *staging, TQ_FORMAT_F32, TQ_PAGE_TOKENS);
    if (page->is_tiled) {
        const page_span whole = {.runs = {page}, .pages = 1, .count = TQ_PAGE_TOKENS};
        TQ_TRY(decode_tiled(cache, &whole, launch, *rows, error));
    }

    void *host = NULL;
    TQ_TRY(tq_host_allocate(cache->context, bytes, &host, error));
    tq_status status = TQ_OK;
    for (int64_t head = 0; head < options->kv_heads && status == TQ_OK; head++) {
        const tq_stored_head *stored = &page->heads[head];
        char *floats = staging->data + head * bytes;
        if (!page->is_tiled) status = expand_head(cache, stored, launch, floats, error);
        if (status != TQ_OK) break;
        status = finish_head(cache, stored, for_window, launch->stream, floats, host, error);
    }
    tq_host_free(cache->context, host, bytes);
    return status;
}

static const tq_run *run_holding(const tq_cache *cache, int64_t position) {
    return cache->state.list.runs[tq_list_index(&cache->setup->options, &cache->state, position)];
}

static bool is_tiled_page(const tq_cache *cache, int64_t position) {
    return tq_is_sealed(&cache->setup->options, &cache->state, position) &&
           run_holding(cache, position)->is_tiled;
}

/* The part of a run that starts at `position`. Whole tiled pages take those after them along. */
static page_span span_from(const tq_cache *cache, int64_t position, int64_t end) {
    const tq_cache_options *options = &cache->setup->options;
    page_span span = {.first = position - tq_run_start(options, position),
                      .count = tq_min(tq_run_end(options, position), end) - position};
    const bool joins = span.count == TQ_PAGE_TOKENS && is_tiled_page(cache, position);
    do {
        span.runs[span.pages++] = run_holding(cache, position);
        position += TQ_PAGE_TOKENS;
    } while (joins && span.pages < PAGES_AT_ONCE && position + TQ_PAGE_TOKENS <= end &&
             is_tiled_page(cache, position));
    return span;
}

/* Exact rows, or those of a row page by way of `staging`. */
static tq_status copy_rows(const tq_cache *cache, const page_span *span, bool is_sealed,
                           const tq_launch *launch, tq_buffer *staging, tq_kv_rows to,
                           tq_error *error) {
    const tq_cache_options *options = &cache->setup->options;
    tq_kv_rows from;
    if (is_sealed) {
        const bool narrows = to.keys.format != TQ_FORMAT_F32;
        TQ_TRY(tq_decode_page(cache, span->runs[0], narrows, launch, staging, &from, error));
    } else {
        from = tq_run_rows(options, span->runs[0], 0);
    }
    from = advanced(from, 0, span->first);
    const tq_shape keys = {options->kv_heads, span->count, options->key_dim};
    const tq_shape values = {options->kv_heads, span->count, options->value_dim};
    const tq_append_args work = {
        .transfers = {conversion(tq_readable(from.keys), to.keys, keys, TQ_FAULT_KEY),
                      conversion(tq_readable(from.values), to.values, values, TQ_FAULT_VALUE)}};
    return cache->context->backend->append(cache->context->device, &work, launch, error);
}

static tq_status decode_range(const tq_cache *cache, int64_t first, int64_t count, tq_kv_rows to,
                              const tq_launch *launch, tq_error *error) {
    tq_buffer staging = {0};
    tq_status status = TQ_OK;
    for (int64_t position = first; position < first + count && status == TQ_OK;) {
        const page_span span = span_from(cache, position, first + count);
        const tq_kv_rows rows = advanced(to, 0, position - first);
        const bool is_sealed = tq_is_sealed(&cache->setup->options, &cache->state, position);
        status = is_tiled_page(cache, position)
                     ? decode_tiled(cache, &span, launch, rows, error)
                     : copy_rows(cache, &span, is_sealed, launch, &staging, rows, error);
        position += span.pages * span.count;
    }
    tq_buffer_release(cache->context, &staging);
    return status;
}

/* Every token that the cache holds fits either format. */
static tq_status import_output(const tq_cache *cache, tq_mutable_rows *to,
                               const tq_mutable_rows *from, tq_shape shape, const char *name,
                               tq_error *error) {
    TQ_TRY(tq_check_pointer(from, name, error));
    *to = *from;
    const tq_format window = cache->setup->options.window_format;
    if (to->format != TQ_FORMAT_F32 && to->format != window) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "%s must be float32, or in the format of the cache's window, which is %s",
                       name, tq_format_name(window));
    }
    return tq_import_mutable_rows(cache->context, to, shape, TQ_NEED_FLOAT, name, error);
}

tq_status tq_cache_decode_range(const tq_cache *cache, int64_t first, int64_t count,
                                const tq_mutable_rows *keys, const tq_mutable_rows *values,
                                const tq_launch *launch, tq_error *error) {
    tq_launch checked;
    TQ_TRY(tq_import_cache_call(cache, &checked, launch, error));
    TQ_TRY(tq_check_range(first, cache->state.first_held, cache->state.length, "first", error));
    TQ_TRY(tq_check_range(count, 0, cache->state.length - first, "count", error));
    const tq_cache_options *options = &cache->setup->options;
    tq_shape shape = {options->kv_heads, count, options->key_dim};
    tq_kv_rows to;
    TQ_TRY(import_output(cache, &to.keys, keys, shape, "keys", error));
    shape.dim = options->value_dim;
    TQ_TRY(import_output(cache, &to.values, values, shape, "values", error));
    if (to.keys.format != to.values.format) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "keys and values must be in the same format");
    }
    if (checked.fault) tq_order_admit(&cache->setup->order, checked.stream);
    return decode_range(cache, first, count, to, &checked, error);
}

tq_status tq_cache_decode(const tq_cache *cache, const tq_mutable_rows *keys,
                          const tq_mutable_rows *values, const tq_launch *launch, tq_error *error) {
    TQ_TRY(tq_check_pointer(cache, "cache", error));
    const tq_cache_state *state = &cache->state;
    return tq_cache_decode_range(cache, state->first_held, state->length - state->first_held, keys,
                                 values, launch, error);
}
