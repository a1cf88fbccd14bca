/* No kernel touches a byte outside its rows, or needs them aligned. Each call is made on ordinary
 * buffers, then on fenced ones, and has to give the same bytes. */
#include <math.h>

#include "fenced.h"

static const int64_t dims[] = {1, 37, 64, 80, 128, 192};
static const int64_t counts[] = {1, 2, 7, 17, 67};

typedef struct bounds_case {
    tq_format format;
    tq_format floats;
    int64_t dim;
    int64_t count;
    placement where;
    int turn;
    uint64_t random;
} bounds_case;

#define EXPECT_SAME_ROWS(fenced, dense)                                                            \
    EXPECT_SAME(fenced_gather(space, fenced), (dense).rows.data, (dense).rows.bytes)

/* Every format, size and placement. Counts and float formats take turns. */
static void for_each_case(workspace *space, tq_format first,
                          void (*check)(workspace *, bounds_case)) {
    int turn = 0;
    for (int format = (int)first; format < tq_format_count(); format++) {
        for (size_t d = 0; d < COUNT_OF(dims); d++) {
            for (int where = 0; where < PLACEMENTS; where++, turn++) {
                const bounds_case subject = {(tq_format)format,
                                             (tq_format)((turn + format) % 3),
                                             dims[d],
                                             counts[turn % COUNT_OF(counts)],
                                             (placement)where,
                                             turn,
                                             turn};
                note("(%s and %s, %lld rows of %lld, placement %d)", tq_format_name(subject.format),
                     tq_format_name(subject.floats), (long long)subject.count,
                     (long long)subject.dim, where);
                check(space, subject);
                fenced_release();
                workspace_clear(space);
            }
        }
    }
}

static void check_codec(workspace *space, bounds_case c) {
    const shape size = {1, c.count, c.dim};
    const tensor steps[3] = {tensor_random(space, c.floats, size, &c.random),
                             tensor_create(space, c.format, size),
                             tensor_create(space, c.floats, size)};
    for (int i = 0; i < 2; i++) {
        const tensor output = fenced_output(steps[i + 1], c.where);
        const tq_codec_args calls[2] = {codec_args(steps[i], steps[i + 1]),
                                        codec_args(fenced_copy(steps[i], c.where), output)};
        for (int call = 0; call < 2; call++) {
            MUST((i ? tq_dequantize : tq_quantize), space->context, &calls[call], NULL);
        }
        EXPECT_SAME_ROWS(output, steps[i + 1]);
    }
}

static void check_dot(workspace *space, bounds_case c) {
    const int64_t query_count = 1 + c.turn % 7;
    const tensor queries =
        tensor_random(space, c.floats, (shape){1, query_count, c.dim}, &c.random);
    const tensor keys = tensor_random(space, c.format, (shape){1, c.count, c.dim}, &c.random);
    const tensor scores = tensor_create(space, TQ_FORMAT_F32, (shape){1, query_count, c.count});
    tq_dot_args args = dot_args(queries, keys, scores);
    MUST(tq_dot, space->context, &args, NULL);
    const tensor output = fenced_output(scores, c.where);
    args = dot_args(fenced_copy(queries, c.where), fenced_copy(keys, c.where), output);
    MUST(tq_dot, space->context, &args, NULL);
    EXPECT_SAME_ROWS(output, scores);
}

static tq_mask open_mask(workspace *space, tq_mask_type type, int64_t queries, int64_t keys) {
    const int64_t entry = type == TQ_MASK_BOOL ? 1 : type == TQ_MASK_F32 ? 4 : 2;
    const int64_t bytes = queries * keys * entry;
    void *data = memset(host_memory(space, bytes), type == TQ_MASK_BOOL, (size_t)bytes);
    return (tq_mask){type ? data : NULL, bytes, type, keys * entry, 0};
}

static void check_attention(workspace *space, bounds_case c) {
    const int64_t kv_heads = 1 + c.turn % 2;
    const shape query_size = {kv_heads * (1 + c.turn % 3), c.turn % 7 < 5 ? 1 : 9, c.dim};
    const shape size = {kv_heads, c.count, c.dim};
    const tensor queries = tensor_random(space, c.floats, query_size, &c.random);
    const tensor keys = tensor_random(space, c.format, size, &c.random);
    const tensor values = tensor_random(space, c.format, size, &c.random);
    const tensor dense = tensor_create(space, c.floats, query_size);
    const tq_mask mask =
        open_mask(space, (tq_mask_type)(c.turn / 3 % 5), query_size.count, c.count);
    const int64_t head_bytes = query_size.heads * (int64_t)sizeof(float);
    tq_segment segment = segment_of(keys, values, 0);
    tq_attention_args args = attention_args(queries, &segment, kv_heads, dense);
    args.mask = mask;
    args.sink_logits = args.alibi_slopes = host_memory(space, head_bytes);
    MUST(tq_attend, space->context, &args, NULL);

    const tensor output = fenced_output(dense, c.where);
    segment = segment_of(fenced_copy(keys, c.where), fenced_copy(values, c.where), 0);
    args.queries = fenced_copy(queries, c.where).rows;
    args.output = writable(output.rows);
    if (mask.data) args.mask.data = fenced_bytes(mask.data, mask.bytes, c.where);
    args.sink_logits = args.alibi_slopes = fenced_bytes(args.sink_logits, head_bytes, c.where);
    args.lse = fenced_memory(head_bytes * query_size.count, c.where);
    tq_launch launch = {.size = sizeof launch};
    MUST(tq_attention_scratch_bytes, space->context, &args, &launch, &launch.scratch_bytes);
    launch.scratch = fenced_memory(launch.scratch_bytes, c.where);
    MUST(tq_attend, space->context, &args, &launch);
    EXPECT_SAME_ROWS(output, dense);
}

static void check_merge(workspace *space, bounds_case c) {
    const shape size = {1, c.count, c.dim};
    const int64_t lse_bytes = c.count * (int64_t)sizeof(float);
    const tensor rows = tensor_random(space, c.floats, size, &c.random);
    const tensor output = fenced_output(rows, c.where);
    const float *lse = fenced_bytes(random_floats(space, c.count, &c.random), lse_bytes, c.where);
    const tq_merge_part part = {fenced_copy(rows, c.where).rows, lse};
    const tq_merge_args args = {.size = sizeof args,
                                .count = c.count,
                                .dim = c.dim,
                                .parts = &part,
                                .part_count = 1,
                                .output = writable(output.rows),
                                .lse = fenced_memory(lse_bytes, c.where)};
    MUST(tq_merge, space->context, &args, NULL);
    EXPECT_SAME_ROWS(output, rows);
    EXPECT_SAME(args.lse, lse, lse_bytes);
}

static void attend_to_page(workspace *space, tensor queries, const tq_page *page, tensor output) {
    const tq_segment segment = {.count = TQ_PAGE_TOKENS, .pages = page};
    const tq_attention_args args = attention_args(queries, &segment, 1, output);
    MUST(tq_attend, space->context, &args, NULL);
}

/* Seals into a fenced slot, then attends to a fenced copy of just the page's bytes. */
static void check_page(workspace *space, bounds_case c) {
    if (c.turn % 3) return; /* a page is 256 rows, so a third of the cases has to do */
    const tensor rows =
        tensor_random(space, c.floats, (shape){1, TQ_PAGE_TOKENS, c.dim}, &c.random);
    tq_page pages[2];
    tq_seal_args args = {.size = sizeof args,
                         .kv_heads = 1,
                         .key_dim = c.dim,
                         .key_format = c.format,
                         .value_format = c.format,
                         .condition_keys = c.turn % 9 != 0,
                         .max_logit_error = INFINITY};
    for (int fence = 0; fence < 2; fence++) {
        args.keys = args.values = fence ? fenced_copy(rows, c.where).rows : rows.rows;
        args.output_bytes = tq_seal_slot_bytes(&args);
        args.output = fence ? fenced_memory(args.output_bytes, c.where)
                            : backend_memory(space, args.output_bytes);
        args.pages = &pages[fence];
        MUST(tq_seal_page, space->context, &args, NULL);
    }
    const int64_t bytes = tq_page_bytes(&pages[0], c.dim, c.dim);
    EXPECT_SAME(pages[1].data, pages[0].data, bytes);

    pages[1].data = fenced_bytes(pages[1].data, bytes, c.where);
    const tensor queries = tensor_random(space, c.floats, (shape){2, 1, c.dim}, &c.random);
    const tensor dense = tensor_create(space, c.floats, queries.shape);
    const tensor output = fenced_output(dense, c.where);
    attend_to_page(space, queries, &pages[0], dense);
    attend_to_page(space, queries, fenced_bytes(&pages[1], sizeof(tq_page), c.where), output);
    EXPECT_SAME_ROWS(output, dense);
}

/* Seals a page, replaces its last rows, decodes them, and attends to it. */
static void use_tiled_page(workspace *space, const tq_page *page, tensor rows, tensor decoded,
                           tensor queries, tensor output) {
    const int64_t first = TQ_PAGE_TOKENS - decoded.shape.count;
    tq_seal_tiled_args seal = {.size = sizeof seal,
                               .kv_heads = 1,
                               .key_dim = rows.shape.dim,
                               .pages = page,
                               .keys = rows.rows,
                               .values = rows.rows};
    MUST(tq_seal_tiled, space->context, &seal, NULL);
    seal.first = first;
    MUST(tq_replace_tiled_rows, space->context, &seal, NULL);
    const tq_decode_tiled_args decode = {.size = sizeof decode,
                                         .kv_heads = 1,
                                         .key_dim = rows.shape.dim,
                                         .pages = page,
                                         .first = first,
                                         .keys = writable(decoded.rows)};
    MUST(tq_decode_tiled, space->context, &decode, NULL);
    const tq_segment whole = {.count = TQ_PAGE_TOKENS};
    tq_attention_args args = attention_args(queries, &whole, 1, output);
    args.segment_count = 0;
    args.tiled = (tq_tiled_segment){.count = TQ_PAGE_TOKENS, .pages = page};
    MUST(tq_attend, space->context, &args, NULL);
}

static void check_tiled_page(workspace *space, bounds_case c) {
    if (c.turn % 3 || c.format == TQ_FORMAT_TQ3_QJL) return;
    const tensor rows =
        tensor_random(space, c.floats, (shape){1, TQ_PAGE_TOKENS, c.dim}, &c.random);
    const tensor queries =
        tensor_random(space, c.floats, (shape){c.turn % 2 ? 9 : 2, 1, c.dim}, &c.random);
    const tensor decoded = tensor_create(space, c.floats, (shape){1, c.count, c.dim});
    const tensor output = tensor_create(space, c.floats, queries.shape);
    const int64_t bytes = tq_tiled_page_bytes(c.format, c.format, c.dim, c.dim);
    const int64_t balance_bytes = c.dim * (int64_t)sizeof(uint16_t);
    const tq_page plain = {backend_memory(space, bytes),
                           memset(host_memory(space, balance_bytes), 0x40, (size_t)balance_bytes),
                           (uint8_t)c.format, (uint8_t)c.format};
    use_tiled_page(space, &plain, rows, decoded, queries, output);

    const placement aligned = c.where == AT_START ? AT_START : AT_END;
    tq_page page = plain;
    page.data = fenced_memory(bytes, aligned);
    page.balance = fenced_bytes(plain.balance, balance_bytes, aligned);
    const tensor fenced[2] = {fenced_output(decoded, c.where), fenced_output(output, c.where)};
    use_tiled_page(space, fenced_bytes(&page, sizeof page, aligned), fenced_copy(rows, c.where),
                   fenced[0], queries, fenced[1]);
    EXPECT_SAME(page.data, plain.data, bytes);
    EXPECT_SAME_ROWS(fenced[0], decoded);
    EXPECT_SAME_ROWS(fenced[1], output);
}

static void codec_stays_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_TQ2, check_codec);
}
static void dot_stays_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_TQ2, check_dot);
}
static void attention_stays_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_F32, check_attention);
}
static void merge_stays_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_TQ8, check_merge);
}
static void pages_stay_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_F32, check_page);
}
static void tiled_pages_stay_in_bounds(workspace *space) {
    for_each_case(space, TQ_FORMAT_F32, check_tiled_page);
}

const test bounds_tests[] = {TEST(codec_stays_in_bounds),
                             TEST(dot_stays_in_bounds),
                             TEST(attention_stays_in_bounds),
                             TEST(merge_stays_in_bounds),
                             TEST(pages_stay_in_bounds),
                             TEST(tiled_pages_stay_in_bounds),
                             {0}};
