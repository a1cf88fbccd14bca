/* Observing queries and sealing pages give the bits of the scalar reference. */
#include <math.h>

#include "validate/validate.h"

enum { KV_HEADS = 2, QUERY_HEADS = 6, QUERIES = 5, QUICK_CASES = 3 };

typedef struct seal_case {
    const char *name;
    int64_t key_dim;
    int64_t value_dim;
    tq_format input;
    tq_format keys;
    tq_format values;
    float max_logit_error; /* 0: no conditioning */
    float magnitude;       /* of the second head's keys; the first's is 1 */
    bool no_queries;
} seal_case;

static const seal_case cases[] = {
    {"the guard widens one head", 128, 128, TQ_FORMAT_F16, TQ_FORMAT_TQ3, TQ_FORMAT_TQ3, 0.4f, 8},
    {"one head stays exact", 64, 64, TQ_FORMAT_BF16, TQ_FORMAT_TQ2, TQ_FORMAT_TQ4, 0.4f, 1000},
    {"no queries", 80, 40, TQ_FORMAT_F32, TQ_FORMAT_TQ3_QJL, TQ_FORMAT_BF16, INFINITY, 1e30f, true},
    {"no conditioning", 128, 128, TQ_FORMAT_F16, TQ_FORMAT_TQ3_QJL, TQ_FORMAT_TQ3, 0, 1},
    {"two blocks", 192, 128, TQ_FORMAT_F16, TQ_FORMAT_TQ3, TQ_FORMAT_TQ2, 0.4f, 3},
    {"tiny keys", 96, 96, TQ_FORMAT_F32, TQ_FORMAT_TQ4, TQ_FORMAT_TQ8, 0.4f, 1e-30f},
    {"keys of zero", 128, 64, TQ_FORMAT_F32, TQ_FORMAT_TQ8, TQ_FORMAT_TQ3_QJL, 0.4f, 0},
    {"float keys", 133, 7, TQ_FORMAT_F32, TQ_FORMAT_F16, TQ_FORMAT_F32, 0.4f, 1},
    {"long rows", 576, 512, TQ_FORMAT_BF16, TQ_FORMAT_TQ3, TQ_FORMAT_TQ3, 0.4f, 2},
};

typedef struct sealed {
    const float *query_sums;
    const tq_page *pages;
    const char *slots;
    int64_t slot_bytes;
} sealed;

/* Channels differ in size, and some have an offset, as in a real model. */
static tensor uneven_keys(workspace *space, const seal_case *subject, uint64_t *random) {
    const shape size = {KV_HEADS, TQ_PAGE_TOKENS, subject->key_dim};
    float *keys = random_floats(space, value_count(size), random);
    for (int64_t i = 0; i < value_count(size); i++) {
        const int64_t channel = i % size.dim;
        keys[i] = keys[i] * (channel % 7 ? 1.0f : 3.0f) + (channel % 29 ? 0.0f : 40.0f);
        if (i >= size.count * size.dim) keys[i] *= subject->magnitude;
    }
    return tensor_from_floats(space, subject->input, size, keys);
}

static float *observe(workspace *space, const seal_case *subject, uint64_t *random) {
    const shape size = {QUERY_HEADS, QUERIES, subject->key_dim};
    const int64_t bytes = KV_HEADS * size.dim * (int64_t)sizeof(float);
    const tq_observe_args args = {.size = sizeof args,
                                  .query_heads = QUERY_HEADS,
                                  .kv_heads = KV_HEADS,
                                  .query_count = QUERIES,
                                  .key_dim = size.dim,
                                  .queries =
                                      tensor_random(space, subject->input, size, random).rows,
                                  .query_sums = upload(space, host_memory(space, bytes), bytes)};
    MUST(tq_observe_queries, space->context, &args, NULL);
    return args.query_sums;
}

static sealed seal(workspace *space, const seal_case *subject, uint64_t random) {
    const shape value_size = {KV_HEADS, TQ_PAGE_TOKENS, subject->value_dim};
    tq_seal_args args = {.size = sizeof args,
                         .kv_heads = KV_HEADS,
                         .key_dim = subject->key_dim,
                         .value_dim = subject->value_dim,
                         .key_format = subject->keys,
                         .value_format = subject->values,
                         .condition_keys = subject->max_logit_error > 0,
                         .max_logit_error = subject->max_logit_error,
                         .observed = subject->no_queries ? 0 : QUERIES * QUERY_HEADS / KV_HEADS,
                         .pages = backend_memory(space, sizeof(tq_page[KV_HEADS]))};
    args.keys = uneven_keys(space, subject, &random).rows;
    args.values = tensor_random(space, subject->input, value_size, &random).rows;
    args.query_sums = observe(space, subject, &random);
    args.output_bytes = KV_HEADS * tq_seal_slot_bytes(&args);
    args.output = backend_memory(space, args.output_bytes);
    MUST(tq_seal_page, space->context, &args, NULL);
    return (sealed){
        download(space, args.query_sums, KV_HEADS * args.key_dim * (int64_t)sizeof(float)),
        download(space, args.pages, sizeof(tq_page[KV_HEADS])),
        download(space, args.output, args.output_bytes), tq_seal_slot_bytes(&args)};
}

static void compare_sealing(validation *run, const seal_case *subject) {
    begin(run, "%s", subject->name);
    const uint64_t seed = random_bits(&run->random);
    const sealed got = seal(run->tested, subject, seed);
    const sealed want = seal(run->scalar, subject, seed);
    expect_same_bytes(run, "query sums", got.query_sums, want.query_sums,
                      KV_HEADS * subject->key_dim * (int64_t)sizeof(float));
    for (int head = 0; head < KV_HEADS; head++) {
        expect_same_bytes(run, "a page's predicted error and formats", &got.pages[head].key_format,
                          &want.pages[head].key_format,
                          sizeof(tq_page) - offsetof(tq_page, key_format));
        expect_same_bytes(run, "a page", got.slots + head * got.slot_bytes,
                          want.slots + head * want.slot_bytes,
                          tq_page_bytes(&want.pages[head], subject->key_dim, subject->value_dim));
    }
}

void check_sealing(validation *run) {
    for (size_t i = 0; i < (run->quick ? QUICK_CASES : COUNT_OF(cases)); i++) {
        compare_sealing(run, &cases[i]);
    }
}
