/* Tiled pages, by themselves and in an engine's pools. Their bytes and the pools' tables are the
 * fuzzer's; only a page's size is the caller's promise. */
#include <string.h>

#include "calls.h"

enum { MOST_HEADS = 2, MOST_PAGES = 2, MOST_REQUESTS = 3, MOST_ENTRIES = 5, MOST_BLOCKS = 6 };

/* Gives a page that the library has to refuse, or hide, if there is no memory for it. */
static tq_page take_page(input *in, int64_t key_dim, int64_t value_dim) {
    const tq_format keys = (uint8_t)take_format(in, TQ_FORMAT_F32, LAST_FORMAT);
    const tq_format values = (uint8_t)take_format(in, TQ_FORMAT_F32, LAST_FORMAT);
    const int64_t bytes = tq_tiled_page_bytes(keys, values, key_dim, value_dim);
    void *data = take_buffer(in, bytes ? bytes : 16, 1);
    return (tq_page){rarely(in) ? NULL : data,
                     take_bool(in) ? take_buffer(in, key_dim, sizeof(uint16_t)) : NULL,
                     (uint8_t)keys, (uint8_t)values};
}

static const tq_page *take_table(input *in, int64_t count, int64_t key_dim, int64_t value_dim) {
    tq_page *pages = host_memory(&in->memory, count * (int64_t)sizeof *pages);
    for (int64_t i = 0; i < count; i++) pages[i] = take_page(in, key_dim, value_dim);
    return pages;
}

tq_tiled_segment take_tiled_segment(input *in, const tq_attention_args *of, int64_t position) {
    if (of->kv_heads < 1 || of->kv_heads > MOST_HEADS) return (tq_tiled_segment){0};
    const int64_t count = 1 + (int64_t)take_bytes(in, 1) % (MOST_PAGES * TQ_PAGE_TOKENS);
    const int64_t pages = (count + TQ_PAGE_TOKENS - 1) / TQ_PAGE_TOKENS;
    return (tq_tiled_segment){take_number(in, position), count,
                              take_table(in, pages * of->kv_heads, of->key_dim, of->value_dim)};
}

static void *copy_of(input *in, const void *data, int64_t bytes) {
    return data && bytes ? memcpy(host_memory(&in->memory, bytes), data, (size_t)bytes) : NULL;
}

/* Sealing and replacing have to agree with the scalar reference. */
void call_tiling(session *state) {
    input *in = &state->in;
    const bool replaces = take_bool(in);
    tq_seal_tiled_args args = {.size = sizeof args, .kv_heads = 1};
    args.key_dim = take_dim(in);
    args.value_dim = take_dim(in);
    args.first = take_number(in, replaces ? (int64_t)take_bytes(in, 1) % TQ_PAGE_TOKENS : 0);
    args.count = replaces ? take_count(in, 20) : 0;
    const int64_t rows = args.count ? args.count : TQ_PAGE_TOKENS;
    args.keys = take_float_rows(in, (shape){1, rows, args.key_dim});
    args.values =
        take_float_rows(in, (shape){1, rows, args.value_dim ? args.value_dim : args.key_dim});
    const tq_page page = take_page(in, args.key_dim, args.value_dim);
    const int64_t bytes =
        tq_tiled_page_bytes(page.key_format, page.value_format, args.key_dim, args.value_dim);
    tq_page twin = page;
    if (bytes) twin.data = copy_of(in, page.data, bytes);

    const __typeof__(&tq_seal_tiled) call = replaces ? tq_replace_tiled_rows : tq_seal_tiled;
    tq_error error;
    args.pages = &page;
    const tq_status status = call(state->context, &args, NULL, &error);
    require_explained(status, &error);
    args.pages = &twin;
    REQUIRE(call(state->scalar, &args, NULL, NULL) == status);
    REQUIRE(status != TQ_OK || memcmp(page.data, twin.data, (size_t)bytes) == 0);

    const tq_decode_tiled_args decode = {.size = sizeof decode,
                                         .kv_heads = 1,
                                         .key_dim = args.key_dim,
                                         .value_dim = args.value_dim,
                                         .pages = &page,
                                         .first = args.first,
                                         .count = args.count,
                                         .keys = writable(args.keys),
                                         .values = writable(args.values)};
    require_explained(tq_decode_tiled(state->context, &decode, NULL, &error), &error);
}

static int32_t *take_numbers(input *in, int64_t count, int64_t below) {
    int32_t *numbers = host_memory(&in->memory, count * (int64_t)sizeof *numbers);
    for (int64_t i = 0; i < count; i++) {
        numbers[i] = (int32_t)take_number(in, (int64_t)take_bytes(in, 2) % below);
    }
    return numbers;
}

static tq_paged_pool take_pool(input *in, const tq_paged_args *of, int64_t block_bytes) {
    const int64_t blocks = 1 + (int64_t)take_bytes(in, 1) % MOST_BLOCKS;
    return (tq_paged_pool){.data = take_buffer(in, blocks, block_bytes),
                           .blocks = blocks,
                           .table = take_numbers(in, of->requests * of->table_width, blocks)};
}

static tq_paged_args take_batch(input *in, const tq_cache_options *options,
                                const tq_paged_sizes *sizes) {
    tq_paged_args args = {.size = sizeof args};
    args.requests = 1 + (int64_t)take_bytes(in, 1) % MOST_REQUESTS;
    args.table_width = MOST_ENTRIES - (int64_t)take_bytes(in, 1) % MOST_ENTRIES;
    args.query_heads = options->kv_heads * (1 + take_bool(in));
    int32_t *starts = take_numbers(in, args.requests + 1, 1);
    int32_t *lengths = take_numbers(in, args.requests, 3 * TQ_PAGE_TOKENS);
    for (int64_t r = 0; r < args.requests; r++) {
        const int32_t count = 1 + (int32_t)take_bytes(in, 1) % 140;
        args.tokens += count;
        if (starts[r + 1] == 0) starts[r + 1] = (int32_t)args.tokens;
        if (lengths[r] >= 0 && lengths[r] < count && !rarely(in)) lengths[r] = count;
    }
    args.starts = starts;
    args.lengths = lengths;
    args.pages = take_pool(in, &args, sizes->page_block_bytes);
    args.window = take_pool(in, &args, sizes->window_block_bytes);
    args.keys = take_float_rows(in, (shape){options->kv_heads, args.tokens, options->key_dim});
    args.values = take_float_rows(in, (shape){options->kv_heads, args.tokens, options->key_dim});
    args.queries = take_float_rows(in, (shape){args.query_heads, args.tokens, options->key_dim});
    args.output =
        writable(take_float_rows(in, (shape){args.query_heads, args.tokens, options->key_dim}));
    return args;
}

void call_paged(session *state) {
    input *in = &state->in;
    tq_cache_options options;
    tq_cache_default_options(&options, sizeof options);
    options.kv_heads = 1 + take_bool(in);
    options.key_dim = 1 + (int64_t)take_bytes(in, 1) % 70;
    options.window_format = take_format(in, TQ_FORMAT_F32, TQ_FORMAT_BF16);
    options.hot_window = take_number(in, TQ_PAGE_TOKENS * take_bool(in));
    options.min_tokens = 0;
    options.sink_tokens = take_number(in, (int64_t)take_bytes(in, 1) % 6);
    options.sliding_window = take_bool(in) ? take_number(in, (int64_t)take_bytes(in, 1)) : 0;
    options.profile = take_profile(in, &options);

    tq_error error;
    tq_paged_sizes sizes = {.size = sizeof sizes};
    tq_paged_layer *layer = NULL;
    tq_status status = tq_paged_get_sizes(&options, &sizes, &error);
    if (status == TQ_OK) status = tq_paged_layer_create(state->context, &options, &layer, &error);
    require_explained(status, &error);
    if (status != TQ_OK) return;
    const tq_paged_args args = take_batch(in, &options, &sizes);
    require_explained(tq_paged_append(layer, &args, NULL, &error), &error);
    require_explained(tq_paged_seal(layer, &args, NULL, &error), &error);
    require_explained(tq_paged_attend(layer, &args, NULL, &error), &error);
    tq_paged_layer_destroy(layer);
}
