/* The known-answer test that a GPU back end passes before it serves. A GPU's compiler or driver may
 * round, fuse or shuffle in a way that no test machine did, and would then store wrong blocks in
 * silence. So a small sample of every operation runs there and on the scalar CPU back end. */
#include "api/self_test.h"

#include <math.h>
#include <string.h>

#include "backend/error.h"

enum {
    BLOCK_FORMATS = TQ_FORMATS - TQ_TQ2,
    ROWS = 4,
    ROW_DIM = TQ_BLOCK + TQ_HALF_BLOCK - 3, /* both block sizes, and padding */
    ROW_CAPACITY = 2 * (TQ_SCALE_BYTES + TQ_BLOCK),
    HEADS = 4,
    DIM = 128,
    QUERIES = 32, /* enough for every prefill kernel */
    TOKENS = TQ_PAGE + QUERIES,
    SLOT_CAPACITY = 2 * TQ_PAGE * DIM * (int)sizeof(float)
};

/* Each back end may err by an eighth of tq3's relative error of 0.18. */
#define ATTENTION_TOLERANCE 0.05

/* Inputs and results, to be copied to and from back-end memory in one piece. */
typedef struct sample {
    float rows[ROWS][ROW_DIM];
    float dot_queries[ROWS][ROW_DIM];
    float queries[HEADS][QUERIES][DIM];
    float keys[TOKENS][DIM];
    float values[TOKENS][DIM];

    uint8_t blocks[BLOCK_FORMATS][ROWS * ROW_CAPACITY];
    float decoded[BLOCK_FORMATS][ROWS][ROW_DIM];
    float scores[BLOCK_FORMATS][ROWS][ROWS];
    _Alignas(TQ_PAGE_ALIGNMENT) uint16_t window[2][QUERIES][DIM];
    float query_sums[DIM];
    _Alignas(TQ_PAGE_ALIGNMENT) uint8_t slot[SLOT_CAPACITY];
    tq_page page;
    float prefill[HEADS][QUERIES][DIM];
    float parts[2][HEADS][DIM];
    float part_lse[2][HEADS];
    float merged[HEADS][DIM];

    _Alignas(TQ_PAGE_ALIGNMENT) uint8_t tiles[SLOT_CAPACITY];
    tq_page tiled_page;
    float untiled[2][ROWS][DIM];
    float tiled_prefill[2][QUERIES][DIM];
    float tiled_decode[HEADS][DIM];
} sample;

/* Uniform from -1 to 1. */
static void fill(void *to, size_t bytes, uint32_t *state) {
    float *values = to;
    for (size_t i = 0; i < bytes / sizeof *values; i++) {
        *state = *state * 1664525u + 1013904223u;
        values[i] = (float)(*state >> 8) * 0x1p-23f - 1.0f;
    }
}

static void make_inputs(sample *inputs) {
    memset(inputs, 0, sizeof *inputs);
    uint32_t state = 1;
    fill(inputs->rows, sizeof inputs->rows, &state);
    fill(inputs->dot_queries, sizeof inputs->dot_queries, &state);
    fill(inputs->queries, sizeof inputs->queries, &state);
    fill(inputs->keys, sizeof inputs->keys, &state);
    fill(inputs->values, sizeof inputs->values, &state);
    for (int i = 0; i < ROW_DIM; i++) {
        inputs->rows[0][i] *= 1e30f;
        inputs->rows[1][i] *= 1e-30f;
    }
    for (int token = 0; token < TOKENS; token++) inputs->keys[token][1] += 8.0f;
}

/* In the steps below, `at` points to back-end memory, and is never read through. */
#define ROWS_OF(array, row_format) {.data = (array), .bytes = sizeof(array), .format = (row_format)}

static tq_status run_codec(tq_context *context, sample *at, int index, tq_error *error) {
    const tq_format format = (tq_format)(TQ_TQ2 + index);
    const tq_codec_args encode = {.size = sizeof encode,
                                  .count = ROWS,
                                  .dim = ROW_DIM,
                                  .input = ROWS_OF(at->rows, TQ_FORMAT_F32),
                                  .output = ROWS_OF(at->blocks[index], format),
                                  .scale = TQ_SCALE_UNBIASED};
    const tq_codec_args decode = {.size = sizeof decode,
                                  .count = ROWS,
                                  .dim = ROW_DIM,
                                  .input = ROWS_OF(at->blocks[index], format),
                                  .output = ROWS_OF(at->decoded[index], TQ_FORMAT_F32)};
    const tq_dot_args dot = {.size = sizeof dot,
                             .query_count = ROWS,
                             .key_count = ROWS,
                             .dim = ROW_DIM,
                             .queries = ROWS_OF(at->dot_queries, TQ_FORMAT_F32),
                             .keys = decode.input,
                             .scores = ROWS_OF(at->scores[index], TQ_FORMAT_F32)};
    TQ_TRY(tq_quantize(context, &encode, NULL, error));
    TQ_TRY(tq_dequantize(context, &decode, NULL, error));
    return tq_dot(context, &dot, NULL, error);
}

static tq_transfer to_window(const float *from, void *to) {
    const tq_rows rows = {from, sizeof(float[QUERIES][DIM]), TQ_FORMAT_F32, 0, 0};
    const int64_t bytes = sizeof(uint16_t[QUERIES][DIM]);
    return (tq_transfer){.from = tq_resolve_rows(rows, QUERIES, DIM),
                         .to = {to, bytes, TQ_FORMAT_F16, bytes / QUERIES, bytes},
                         .heads = 1,
                         .count = QUERIES,
                         .dim = DIM,
                         .limit = tq_overflow_magnitude(TQ_F16),
                         .fault = TQ_FAULT_KEY,
                         .too_big = TQ_FAULT_KEY_RANGE};
}

/* What a cache would do: the last tokens go to a window, and those before them into a page. */
static tq_status store_tokens(tq_context *context, sample *at, tq_error *error) {
    const tq_rows queries = ROWS_OF(at->queries, TQ_FORMAT_F32);
    const tq_append_args append = {.transfers = {to_window(at->keys[TQ_PAGE], at->window[0]),
                                                 to_window(at->values[TQ_PAGE], at->window[1])},
                                   .observe = {.size = sizeof append.observe,
                                               .query_heads = HEADS,
                                               .kv_heads = 1,
                                               .query_count = QUERIES,
                                               .key_dim = DIM,
                                               .queries = tq_resolve_rows(queries, QUERIES, DIM),
                                               .scale = 0.1f,
                                               .query_sums = at->query_sums},
                                   .previous_sums = at->query_sums};
    const tq_launch launch = {.size = sizeof launch};
    TQ_TRY(context->backend->append(context->device, &append, &launch, error));

    const tq_seal_args seal = {.size = sizeof seal,
                               .kv_heads = 1,
                               .key_dim = DIM,
                               .keys = ROWS_OF(at->keys, TQ_FORMAT_F32),
                               .values = ROWS_OF(at->values, TQ_FORMAT_F32),
                               .key_format = TQ_FORMAT_TQ3,
                               .value_format = TQ_FORMAT_TQ3,
                               .condition_keys = true,
                               .max_logit_error = 0.4f,
                               .query_sums = at->query_sums,
                               .observed = (int64_t)HEADS * QUERIES,
                               .output = at->slot,
                               .output_bytes = sizeof at->slot,
                               .pages = &at->page};
    return tq_seal_page(context, &seal, NULL, error);
}

/* A prefill over page and window, then a decode step over each alone, and their merge. */
static tq_status run_attention(tq_context *context, sample *at, tq_error *error) {
    const tq_segment segments[2] = {{.count = TQ_PAGE, .pages = &at->page},
                                    {.position = TQ_PAGE,
                                     .count = QUERIES,
                                     .keys = ROWS_OF(at->window[0], TQ_FORMAT_F16),
                                     .values = ROWS_OF(at->window[1], TQ_FORMAT_F16)}};
    tq_attention_args args = {.size = sizeof args,
                              .query_heads = HEADS,
                              .kv_heads = 1,
                              .query_count = QUERIES,
                              .key_dim = DIM,
                              .queries = ROWS_OF(at->queries, TQ_FORMAT_F32),
                              .query_position = TQ_PAGE,
                              .segments = segments,
                              .segment_count = 2,
                              .output = ROWS_OF(at->prefill, TQ_FORMAT_F32),
                              .scale = 0.2f,
                              .causal = true};
    TQ_TRY(tq_attend(context, &args, NULL, error));

    tq_merge_part parts[2];
    args.query_count = 1;
    args.query_position = TOKENS - 1;
    args.segment_count = 1;
    for (int i = 0; i < 2; i++) {
        args.segments = &segments[i];
        args.output = (tq_mutable_rows)ROWS_OF(at->parts[i], TQ_FORMAT_F32);
        args.lse = at->part_lse[i];
        TQ_TRY(tq_attend(context, &args, NULL, error));
        parts[i] = (tq_merge_part){ROWS_OF(at->parts[i], TQ_FORMAT_F32), at->part_lse[i]};
    }
    const tq_merge_args merge = {.size = sizeof merge,
                                 .count = HEADS,
                                 .dim = DIM,
                                 .parts = parts,
                                 .part_count = 2,
                                 .output = ROWS_OF(at->merged, TQ_FORMAT_F32)};
    return tq_merge(context, &merge, NULL, error);
}

static tq_status tile_tokens(tq_context *context, sample *at, tq_error *error) {
    const tq_page page = {at->tiles, NULL, TQ_FORMAT_TQ3, TQ_FORMAT_TQ4};
    const tq_seal_tiled_args seal = {.size = sizeof seal,
                                     .kv_heads = 1,
                                     .key_dim = DIM,
                                     .pages = &page,
                                     .keys = ROWS_OF(at->keys, TQ_FORMAT_F32),
                                     .values = ROWS_OF(at->values, TQ_FORMAT_F32)};
    const tq_decode_tiled_args decode = {.size = sizeof decode,
                                         .kv_heads = 1,
                                         .key_dim = DIM,
                                         .pages = &page,
                                         .count = ROWS,
                                         .keys = ROWS_OF(at->untiled[0], TQ_FORMAT_F32),
                                         .values = ROWS_OF(at->untiled[1], TQ_FORMAT_F32)};
    TQ_TRY(tq_seal_tiled(context, &seal, NULL, error));
    TQ_TRY(tq_decode_tiled(context, &decode, NULL, error));
    return tq_memory_copy(context, &at->tiled_page, &page, sizeof page, TQ_COPY_TO_BACKEND, NULL,
                          error);
}

/* A prefill and a decode step over the tiled page and the window. The prefill takes the window's
 * rows as its queries, because 16-bit ones have kernels of their own. */
static tq_status attend_to_tiles(tq_context *context, sample *at, tq_error *error) {
    const tq_segment window = {.position = TQ_PAGE,
                               .count = QUERIES,
                               .keys = ROWS_OF(at->window[0], TQ_FORMAT_F16),
                               .values = ROWS_OF(at->window[1], TQ_FORMAT_F16)};
    tq_attention_args args = {.size = sizeof args,
                              .query_heads = 2,
                              .kv_heads = 1,
                              .query_count = QUERIES,
                              .key_dim = DIM,
                              .queries = ROWS_OF(at->window, TQ_FORMAT_F16),
                              .query_position = TQ_PAGE,
                              .segments = &window,
                              .segment_count = 1,
                              .output = ROWS_OF(at->tiled_prefill, TQ_FORMAT_F32),
                              .scale = 0.1f,
                              .causal = true,
                              .tiled = {0, TQ_PAGE, &at->tiled_page}};
    TQ_TRY(tq_attend(context, &args, NULL, error));
    args.query_heads = HEADS;
    args.query_count = 1;
    args.queries = (tq_rows)ROWS_OF(at->queries, TQ_FORMAT_F32);
    args.query_position = TOKENS - 1;
    args.output = (tq_mutable_rows)ROWS_OF(at->tiled_decode, TQ_FORMAT_F32);
    args.scale = 0.2f;
    return tq_attend(context, &args, NULL, error);
}

/* `formats` are those of the back end under test. */
static tq_status run_steps(tq_context *context, uint32_t formats, sample *at, tq_error *error) {
    for (int index = 0; index < BLOCK_FORMATS; index++) {
        if (formats >> (TQ_TQ2 + index) & 1) TQ_TRY(run_codec(context, at, index, error));
    }
    TQ_TRY(store_tokens(context, at, error));
    TQ_TRY(run_attention(context, at, error));
    TQ_TRY(tile_tokens(context, at, error));
    return attend_to_tiles(context, at, error);
}

static tq_status run_on_device(tq_context *context, sample *results, tq_error *error) {
    const int64_t bytes = sizeof *results;
    void *memory = NULL;
    TQ_TRY(tq_memory_allocate(context, bytes, &memory, error));
    tq_status status =
        tq_memory_copy(context, memory, results, bytes, TQ_COPY_TO_BACKEND, NULL, error);
    if (status == TQ_OK) status = run_steps(context, context->backend->formats, memory, error);
    if (status == TQ_OK) {
        status = tq_memory_copy(context, results, memory, bytes, TQ_COPY_FROM_BACKEND, NULL, error);
    }
    tq_memory_free(context, memory, bytes);
    return status;
}

static tq_status run_on_cpu(const tq_context *context, sample *results, tq_error *error) {
    const tq_context_options options = {
        .size = sizeof options, .backend = "scalar", .threads = 1, .allocator = context->allocator};
    tq_context *cpu = NULL;
    TQ_TRY(tq_open_context(&options, &cpu, error));
    const tq_status status = run_steps(cpu, context->backend->formats, results, error);
    tq_context_destroy(cpu);
    return status;
}

static bool same_bytes(const void *got, const void *want, size_t bytes) {
    return memcmp(got, want, bytes) == 0;
}

/* As a root mean square; false for NaN. */
static bool close_floats(const void *got_floats, const void *want_floats, size_t bytes) {
    const float *got = got_floats;
    const float *want = want_floats;
    double difference = 0.0;
    double size = 0.0;
    for (size_t i = 0; i < bytes / sizeof *got; i++) {
        difference += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return sqrt(difference) <= ATTENTION_TOLERANCE * sqrt(size);
}

static bool same_page(const sample *got, const sample *want) {
    return got->page.key_format == want->page.key_format &&
           got->page.value_format == want->page.value_format &&
           got->page.holds_balance == want->page.holds_balance &&
           got->page.logit_error == want->page.logit_error &&
           same_bytes(got->slot, want->slot, (size_t)tq_page_bytes(&want->page, DIM, DIM));
}

/* The first operation whose results differ, or NULL. */
static const char *find_difference(const sample *got, const sample *want) {
#define AGREE(test, field) test(got->field, want->field, sizeof want->field)
    if (!AGREE(same_bytes, blocks)) return "quantize";
    if (!AGREE(same_bytes, decoded)) return "dequantize";
    if (!AGREE(same_bytes, scores)) return "dot";
    if (!AGREE(same_bytes, window) || !AGREE(same_bytes, query_sums)) return "append";
    if (!same_page(got, want)) return "seal";
    if (!AGREE(close_floats, prefill) || !AGREE(close_floats, parts)) return "attend";
    if (!AGREE(close_floats, part_lse)) return "attend";
    if (!AGREE(close_floats, merged)) return "merge";
    if (!AGREE(same_bytes, tiles)) return "sealing a tiled page";
    if (!AGREE(same_bytes, untiled)) return "decoding a tiled page";
    if (!AGREE(close_floats, tiled_prefill)) return "prefill on tiled pages";
    if (!AGREE(close_floats, tiled_decode)) return "decode on tiled pages";
#undef AGREE
    return NULL;
}

static tq_status compare_runs(tq_context *context, sample *got, sample *want, tq_error *error) {
    make_inputs(want);
    *got = *want;
    TQ_TRY(run_on_cpu(context, want, error));

    tq_error cause;
    const tq_status status = run_on_device(context, got, &cause);
    if (status != TQ_OK) {
        return TQ_FAIL(error, status == TQ_ERROR_MEMORY ? status : TQ_ERROR_UNAVAILABLE,
                       "back end '%s' failed its self-test: %.400s", context->name, cause.message);
    }
    const char *operation = find_difference(got, want);
    if (!operation) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_UNAVAILABLE,
                   "back end '%s' failed its self-test: %s differs from the CPU's", context->name,
                   operation);
}

tq_status tq_self_test(tq_context *context, tq_error *error) {
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(context, sizeof(sample[2]), &memory, error));
    sample *samples = memory;
    const tq_status status = compare_runs(context, &samples[0], &samples[1], error);
    tq_host_free(context, memory, sizeof(sample[2]));
    return status;
}
