#include "validate/attention_case.h"

#include <math.h>
#include <string.h>

#include "validate/tiled_pages.h"

enum { LEAST_ROWS = 64 }; /* the accuracy bound is statistical */
enum { SINKS = 4 };

#define FAR_LOGIT 120.0f /* e^120 overflows float32, and e^-120 vanishes */

/* One call, as the back end gets it and as the float64 reference does. */
typedef struct attention_call {
    workspace *space;
    uint64_t *random;
    attention_problem problem;
    tq_attention_args args;
    tq_segment segments[2];
} attention_call;

static shape value_shape(const attention_problem *problem) {
    return (shape){problem->keys.heads, problem->keys.count, problem->value_dim};
}

/* Values that `format` holds exactly, unless it is quantized. Tokens differ in size. */
static float *draw_rows(attention_call *call, tq_format format, shape size) {
    const int64_t count = value_count(size);
    float *values = random_floats(call->space, count, call->random);
    for (int64_t row = 0; row * size.dim < count; row++) {
        const float magnitude = 0.5f + 0.25f * (float)(row % 5);
        for (int64_t i = 0; i < size.dim; i++) values[row * size.dim + i] *= magnitude;
    }
    if (tq_format_is_quantized(format)) return values;
    return unpack_floats(call->space, format, pack_floats(call->space, format, values, count),
                         count);
}

/* Stores `values`, and points `decoded` at what they then read as. */
static tensor store(workspace *space, tq_format format, shape size, const float *values,
                    const tq_rotation *rotation, const float **decoded) {
    const tensor rows = tensor_from_floats(space, format, size, values);
    if (!rotation) {
        *decoded = tensor_to_floats(space, rows);
        return rows;
    }
    const tensor floats = tensor_from_floats(space, TQ_FORMAT_F32, size, values);
    tq_codec_args encode = codec_args(floats, rows);
    tq_codec_args decode = codec_args(rows, floats);
    encode.rotation = decode.rotation = rotation;
    MUST(tq_quantize, space->context, &encode, NULL);
    MUST(tq_dequantize, space->context, &decode, NULL);
    *decoded = tensor_to_floats(space, floats);
    return rows;
}

static void store_rows(attention_call *call, const attention_case *subject) {
    attention_problem *problem = &call->problem;
    const kv_rows drawn = {draw_rows(call, subject->keys, problem->keys),
                           draw_rows(call, subject->values, value_shape(problem))};
    problem->original = drawn;
    tensor keys = store(call->space, subject->keys, problem->keys, drawn.keys,
                        call->args.key_rotation, &problem->decoded.keys);
    tensor values = store(call->space, subject->values, value_shape(problem), drawn.values,
                          call->args.value_rotation, &problem->decoded.values);
    if (subject->layout == TOKEN_MAJOR) {
        keys = tensor_token_major(call->space, keys);
        values = tensor_token_major(call->space, values);
    }
    const int64_t cut = subject->layout == SPLIT ? subject->tokens / 3 : 0;
    const int64_t rest = subject->tokens - cut;
    call->segments[0] =
        segment_of(tensor_slice(keys, cut, rest), tensor_slice(values, cut, rest), cut);
    call->segments[1] = segment_of(tensor_slice(keys, 0, cut), tensor_slice(values, 0, cut), 0);
    call->args.segment_count = cut ? 2 : 1;
}

static void decode_page(workspace *space, const tq_page *page, const attention_problem *problem,
                        int64_t count, float *keys, float *values) {
    const int64_t key_bytes = count * tq_row_bytes(TQ_FORMAT_F32, problem->keys.dim);
    const int64_t value_bytes = count * tq_row_bytes(TQ_FORMAT_F32, problem->value_dim);
    const tq_decode_tiled_args args = {
        .size = sizeof args,
        .kv_heads = 1,
        .key_dim = problem->keys.dim,
        .value_dim = problem->value_dim,
        .pages = page,
        .count = count,
        .keys = {backend_memory(space, key_bytes), key_bytes, TQ_FORMAT_F32},
        .values = {backend_memory(space, value_bytes), value_bytes, TQ_FORMAT_F32}};
    MUST(tq_decode_tiled, space->context, &args, NULL);
    memcpy(keys, download(space, args.keys.data, key_bytes), (size_t)key_bytes);
    memcpy(values, download(space, args.values.data, value_bytes), (size_t)value_bytes);
}

static void seal_page(workspace *space, const attention_case *subject, tensor keys, tensor values,
                      int64_t index, tq_page *table) {
    tq_seal_args args = {
        .size = sizeof args,
        .kv_heads = subject->kv_heads,
        .key_dim = keys.shape.dim,
        .value_dim = values.shape.dim,
        .keys = tensor_slice(keys, index * TQ_PAGE_TOKENS, TQ_PAGE_TOKENS).rows,
        .values = tensor_slice(values, index * TQ_PAGE_TOKENS, TQ_PAGE_TOKENS).rows,
        .key_format = subject->keys,
        .value_format = subject->values,
        .condition_keys = true,
        .max_logit_error = index % 3 == 1 ? 0.05f : INFINITY, /* so that pages differ in format */
        .pages = table + index * subject->kv_heads};
    args.output_bytes = subject->kv_heads * tq_seal_slot_bytes(&args);
    args.output = backend_memory(space, args.output_bytes);
    MUST(tq_seal_page, space->context, &args, NULL);
}

static void store_pages(attention_call *call, const attention_case *subject) {
    workspace *space = call->space;
    attention_problem *problem = &call->problem;
    float *uneven = draw_rows(call, TQ_FORMAT_F16, problem->keys);
    for (int64_t i = 0; i < value_count(problem->keys); i += 16) uneven[i] = 3 * uneven[i] + 10;
    const tensor keys = tensor_from_floats(space, TQ_FORMAT_F16, problem->keys, uneven);
    const tensor values = tensor_random(space, TQ_FORMAT_F16, value_shape(problem), call->random);
    problem->original = (kv_rows){tensor_to_floats(space, keys), tensor_to_floats(space, values)};

    const int64_t pages = subject->tokens / TQ_PAGE_TOKENS;
    const int64_t table_bytes = pages * subject->kv_heads * (int64_t)sizeof(tq_page);
    tq_page *table = backend_memory(space, table_bytes);
    for (int64_t page = 0; page < pages; page++)
        seal_page(space, subject, keys, values, page, table);

    const int64_t sealed = pages * TQ_PAGE_TOKENS - (subject->layout == CUT_PAGE ? 45 : 0);
    const tq_page *entries = download(space, table, table_bytes);
    float *decoded_keys = tensor_to_floats(space, keys);
    float *decoded_values = tensor_to_floats(space, values);
    for (int64_t i = 0; i < pages * subject->kv_heads; i++) {
        const int64_t first = i / subject->kv_heads * TQ_PAGE_TOKENS;
        const int64_t row = i % subject->kv_heads * subject->tokens + first;
        const int64_t count = sealed - first < TQ_PAGE_TOKENS ? sealed - first : TQ_PAGE_TOKENS;
        decode_page(space, &entries[i], problem, count, decoded_keys + row * keys.shape.dim,
                    decoded_values + row * values.shape.dim);
    }
    problem->decoded = (kv_rows){decoded_keys, decoded_values};

    const int64_t rest = subject->tokens - sealed;
    call->segments[0] = (tq_segment){.count = sealed, .pages = table};
    call->segments[1] =
        segment_of(tensor_slice(keys, sealed, rest), tensor_slice(values, sealed, rest), sealed);
    call->args.segment_count = 2;
}

static void store_tiles(attention_call *call, const attention_case *subject) {
    workspace *space = call->space;
    attention_problem *problem = &call->problem;
    const tensor keys = uneven_rows(space, TQ_FORMAT_F16, problem->keys, call->random);
    const tensor values = uneven_rows(space, TQ_FORMAT_F16, value_shape(problem), call->random);
    call->args.segment_count = subject->layout - TILED;
    for (int64_t i = 0; i < call->args.segment_count; i++) {
        call->segments[i] = segment_of(tensor_slice(keys, i * SINKS, SINKS),
                                       tensor_slice(values, i * SINKS, SINKS), i * SINKS);
    }
    const tq_format formats[2] = {subject->keys, subject->values};
    const tiled_tokens stored = store_in_tiles(
        space, keys, values, call->args.segment_count * SINKS, formats, call->random);
    call->args.tiled = stored.segment;
    problem->original = (kv_rows){tensor_to_floats(space, keys), tensor_to_floats(space, values)};
    problem->decoded = stored.decoded;
}

/* By turns, a row's logits are all huge, all tiny, huge and then tiny, or the reverse. */
static float far_offset(int64_t row, int64_t key, int64_t keys) {
    const bool late = key >= keys / 2;
    return (row >> late & 1) ? FAR_LOGIT : -FAR_LOGIT;
}

/* Scattered holes, a long run that no query sees, and one query that sees nothing. */
static void add_mask(attention_call *call, const attention_case *subject) {
    const shape size = {subject->query_heads, subject->queries, subject->tokens};
    const int64_t count = value_count(size);
    const bool boolean = subject->mask == TQ_MASK_BOOL;
    float *bias = random_floats(call->space, count, call->random);
    uint8_t *flags = host_memory(call->space, count);
    for (int64_t i = 0; i < count; i++) {
        const int64_t key = i % size.dim;
        const bool hidden = bias[i] < -1 || (i < size.dim && !subject->shared_mask) ||
                            (key > size.dim / 8 && key < size.dim / 2);
        flags[i] = hidden ? 0 : (uint8_t)(1 + i % 255);
        bias[i] = hidden ? -INFINITY : boolean ? 0.0f : roundf(bias[i] * 8) / 8;
        if (subject->extreme) bias[i] += far_offset(i / size.dim, key, size.dim);
        if (subject->shared_mask) bias[i] = bias[key];
    }
    const tq_format format = subject->mask == TQ_MASK_F32   ? TQ_FORMAT_F32
                             : subject->mask == TQ_MASK_F16 ? TQ_FORMAT_F16
                                                            : TQ_FORMAT_BF16;
    const int64_t entry = boolean ? 1 : tq_row_bytes(format, 1);
    const void *stored = boolean ? flags : pack_floats(call->space, format, bias, count);
    call->problem.mask = bias;
    call->args.mask = (tq_mask){upload(call->space, stored, count * entry), count * entry,
                                subject->mask, size.dim * entry, size.count * size.dim * entry};
    if (subject->shared_mask) call->args.mask.row_stride = call->args.mask.head_stride = 0;
}

/* Gives head h the value first + h * step, on both sides. An extreme one ends in outliers. */
static void per_head(attention_call *call, float first, float step, bool extreme,
                     const float **exact, const float **argument) {
    const int64_t bytes = call->args.query_heads * (int64_t)sizeof(float);
    float *values = host_memory(call->space, bytes);
    for (int64_t h = 0; h < call->args.query_heads; h++) values[h] = first + (float)h * step;
    const float outliers[] = {FAR_LOGIT, -FAR_LOGIT, -INFINITY};
    if (extreme)
        memcpy(values + call->args.query_heads - COUNT_OF(outliers), outliers, sizeof outliers);
    *exact = values;
    *argument = upload(call->space, values, bytes);
}

static void add_options(attention_call *call, const attention_case *subject) {
    attention_problem *problem = &call->problem;
    tq_attention_args *args = &call->args;
    args->scale = problem->scale = subject->scale;
    args->softcap = problem->softcap = subject->softcap;
    args->causal = problem->causal = !subject->bidirectional;
    args->sliding_window = problem->sliding_window = subject->sliding_window;
    problem->length = subject->tokens - subject->unused;
    problem->query_position = problem->length - subject->queries;
    if (subject->unused) {
        args->length = upload(call->space, &(int32_t){(int32_t)problem->length}, sizeof(int32_t));
    } else {
        args->query_position = problem->query_position;
    }
    if (subject->mask) add_mask(call, subject);
    if (subject->alibi)
        per_head(call, 0.01f, 0.004f, false, &problem->alibi_slopes, &args->alibi_slopes);
    if (subject->alibi && subject->mask) {
        per_head(call, 0.5f, 0.125f, false, &problem->mask_scales, &args->mask_scales);
    }
    if (subject->sinks)
        per_head(call, 2.0f, 0.25f, subject->extreme, &problem->sink_logits, &args->sink_logits);
}

static attention_result attend(attention_call *call, tq_format floats) {
    workspace *space = call->space;
    attention_problem *problem = &call->problem;
    /* Taken as rows of one head, a slice is one call's heads. */
    const int64_t rows = problem->queries.heads * problem->queries.count;
    const shape query_size = {1, problem->calls * rows, problem->keys.dim};
    problem->query_values = draw_rows(call, floats, query_size);
    const tensor queries = tensor_from_floats(space, floats, query_size, problem->query_values);
    const tensor output =
        tensor_create(space, floats, (shape){1, query_size.count, problem->value_dim});
    const tensor lse = tensor_create(space, TQ_FORMAT_F32, (shape){1, query_size.count, 1});
    for (int64_t first = 0; first < query_size.count; first += rows) {
        call->args.queries = tensor_slice(queries, first, rows).rows;
        call->args.output = writable(tensor_slice(output, first, rows).rows);
        call->args.queries.head_stride = call->args.output.head_stride = 0;
        call->args.lse = writable(tensor_slice(lse, first, rows).rows).data;
        MUST(tq_attend, space->context, &call->args, NULL);
    }
    return (attention_result){tensor_to_floats(space, output), tensor_to_floats(space, lse),
                              floats};
}

void check_attention_case(validation *run, attention_case subject) {
    if (!subject.key_dim) subject.key_dim = 128;
    if (!subject.value_dim) subject.value_dim = subject.key_dim;
    begin(run, "%s (%s of %lld, %s of %lld, %lld/%lld heads, %lld x %lld)", subject.name,
          tq_format_name(subject.keys), (long long)subject.key_dim, tq_format_name(subject.values),
          (long long)subject.value_dim, (long long)subject.query_heads, (long long)subject.kv_heads,
          (long long)subject.queries, (long long)subject.tokens);
    const int64_t rows = subject.query_heads * subject.queries;
    attention_call call = {
        .space = run->tested,
        .random = &run->random,
        .problem = {.calls = (LEAST_ROWS + rows - 1) / rows,
                    .queries = {subject.query_heads, subject.queries, subject.key_dim},
                    .keys = {subject.kv_heads, subject.tokens, subject.key_dim},
                    .value_dim = subject.value_dim},
        .args = {.size = sizeof call.args,
                 .query_heads = subject.query_heads,
                 .kv_heads = subject.kv_heads,
                 .query_count = subject.queries,
                 .key_dim = subject.key_dim,
                 .value_dim = subject.value_dim,
                 .segments = call.segments}};
    tq_rotation *rotations[2] = {NULL, NULL};
    for (int i = 0; i < 2 && subject.own_seeds; i++) {
        MUST(tq_rotation_create, call.space->context, TQ_ROTATION_HADAMARD, 7 + 2 * i,
             &rotations[i]);
    }
    call.args.key_rotation = rotations[0];
    call.args.value_rotation = rotations[1];
    (subject.layout >= TILED   ? store_tiles
     : subject.layout >= PAGED ? store_pages
                               : store_rows)(&call, &subject);
    add_options(&call, &subject);
    const attention_result result = attend(&call, subject.floats);
    expect_attention_accurate(run, &call.problem, result);
    for (int i = 0; i < 2; i++) tq_rotation_destroy(rotations[i]);
}
