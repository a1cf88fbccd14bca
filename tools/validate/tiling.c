/* Sealing, replacing and decoding rows of tiled pages give the bits of the scalar reference. */
#include <math.h>

#include "validate/short_names.h"
#include "validate/tiled_pages.h"

/* The replaced rows start and end inside a quad, and span a tile's edge. */
enum { KV_HEADS = 2, FIRST_REPLACED = 27, REPLACED = 42, QUICK_CASES = 4 };

typedef struct tiling_case {
    const char *name;
    int64_t key_dim;
    int64_t value_dim;
    tq_format floats; /* of the rows, both ways */
    tq_format formats[KV_HEADS][2];
    float magnitude; /* of the second head's rows. The first alone has a balance. */
} tiling_case;

static const tiling_case cases[] = {
    {"narrow codes", 128, 64, F32, {{TQ3, TQ3}, {TQ2, TQ4}}, 1},
    {"wide codes", 40, 72, BF16, {{TQ5, TQ6}, {TQ8, TQ5}}, 1e30f},
    {"exact sides", 133, 7, F32, {{TQ6, BF16}, {F16, TQ8}}, 1e-30f},
    {"rows of zero", 64, 64, F32, {{TQ4, TQ2}, {TQ3, TQ6}}, 0},
    {"subnormal rows", 96, 96, F32, {{F32, F16}, {TQ8, TQ3}}, 1e-38f},
    {"two blocks", 192, 256, F16, {{TQ3, TQ2}, {TQ4, TQ5}}, 100},
    {"long rows", 576, 512, BF16, {{TQ2, TQ3}, {TQ6, TQ8}}, 1},
};

static tensor draw(workspace *space, const tiling_case *subject, shape size, uint64_t *random) {
    float *values = tensor_to_floats(space, uneven_rows(space, F32, size, random));
    for (int64_t i = size.count * size.dim; i < value_count(size); i++) {
        values[i] *= subject->magnitude;
    }
    return tensor_token_major(space, tensor_from_floats(space, subject->floats, size, values));
}

static int64_t page_bytes(const tiling_case *subject, int head) {
    return tq_tiled_page_bytes(subject->formats[head][0], subject->formats[head][1],
                               subject->key_dim, subject->value_dim);
}

static void make_pages(workspace *space, const tiling_case *subject, tq_page *pages,
                       uint64_t *random) {
    for (int head = 0; head < KV_HEADS; head++) {
        pages[head] =
            (tq_page){backend_memory(space, page_bytes(subject, head)), NULL,
                      (uint8_t)subject->formats[head][0], (uint8_t)subject->formats[head][1]};
    }
    pages[0].balance = upload(space, draw_balance(space, subject->key_dim, random),
                              subject->key_dim * (int64_t)sizeof(uint16_t));
}

static tq_seal_tiled_args draw_rows(workspace *space, const tiling_case *subject,
                                    const tq_page *pages, int64_t first, int64_t count,
                                    uint64_t *random) {
    const tensor keys = draw(space, subject, (shape){KV_HEADS, count, subject->key_dim}, random);
    return seal_args(keys,
                     draw(space, subject, (shape){KV_HEADS, count, subject->value_dim}, random),
                     pages, first);
}

typedef struct tiled {
    const void *sealed[KV_HEADS];
    const void *replaced[KV_HEADS];
    tensor decoded[2];
} tiled;

static tiled tile(workspace *space, const tiling_case *subject, uint64_t random) {
    tq_page pages[KV_HEADS];
    make_pages(space, subject, pages, &random);
    tiled result;
    tq_seal_tiled_args args = draw_rows(space, subject, pages, 0, TQ_PAGE_TOKENS, &random);
    MUST(tq_seal_tiled, space->context, &args, NULL);
    for (int head = 0; head < KV_HEADS; head++) {
        result.sealed[head] = download(space, pages[head].data, page_bytes(subject, head));
    }
    args = draw_rows(space, subject, pages, FIRST_REPLACED, REPLACED, &random);
    MUST(tq_replace_tiled_rows, space->context, &args, NULL);
    args = draw_rows(space, subject, pages, TQ_PAGE_TOKENS - 1, 1, &random);
    args.keys.data = NULL;
    MUST(tq_replace_tiled_rows, space->context, &args, NULL);
    for (int head = 0; head < KV_HEADS; head++) {
        result.replaced[head] = download(space, pages[head].data, page_bytes(subject, head));
    }

    shape size = {KV_HEADS, TQ_PAGE_TOKENS - FIRST_REPLACED - REPLACED + 2, subject->key_dim};
    result.decoded[0] = tensor_create(space, subject->floats, size);
    size.dim = subject->value_dim;
    result.decoded[1] = tensor_create(space, subject->floats, size);
    decode_tiled(space, pages, TQ_PAGE_TOKENS - size.count - 1, result.decoded[0],
                 result.decoded[1]);
    return result;
}

static void compare_tiling(validation *run, const tiling_case *subject) {
    begin(run, "%s", subject->name);
    const uint64_t seed = random_bits(&run->random);
    const tiled got = tile(run->tested, subject, seed);
    const tiled want = tile(run->scalar, subject, seed);
    for (int head = 0; head < KV_HEADS; head++) {
        const int64_t bytes = page_bytes(subject, head);
        expect_same_bytes(run, "a sealed page", got.sealed[head], want.sealed[head], bytes);
        expect_same_bytes(run, "a page with replaced rows", got.replaced[head], want.replaced[head],
                          bytes);
    }
    for (int side = 0; side < 2; side++) {
        const tq_rows rows = got.decoded[side].rows;
        expect_same_bytes(run, side ? "decoded values" : "decoded keys",
                          download(run->tested, rows.data, rows.bytes),
                          want.decoded[side].rows.data, rows.bytes);
    }
}

/* A bad value spoils its channel's mean, and so every row. Only its own may be named. */
static void check_refusal(validation *run, float bad, const char *words) {
    begin(run, "a value of %g", (double)bad);
    const shape size = {KV_HEADS, TQ_PAGE_TOKENS, 64};
    float *values = random_floats(run->tested, value_count(size), &run->random);
    values[(TQ_PAGE_TOKENS + 77) * size.dim + 5] = bad;
    const tiling_case subject = {"", size.dim, size.dim, F32, {{TQ3, TQ3}, {TQ3, TQ3}}};
    tq_page pages[KV_HEADS];
    make_pages(run->tested, &subject, pages, &run->random);
    const tensor rows = tensor_from_floats(run->tested, F32, size, values);
    tq_seal_tiled_args args = seal_args(rows, rows, pages, 0);
    args.keys.data = NULL;
    tq_error error;
    expect_refused(run, tq_seal_tiled(run->tested->context, &args, NULL, &error), &error, words);
}

void check_tiling(validation *run) {
    for (size_t i = 0; i < (run->quick ? QUICK_CASES : COUNT_OF(cases)); i++) {
        compare_tiling(run, &cases[i]);
    }
    check_refusal(run, NAN, "value row 77 of head 1 holds NaN");
    check_refusal(run, 0x1p120f, "value row 77 of head 1 is too large");
}
