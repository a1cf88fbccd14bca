/* The host moves rows about as float16, and so hands back rows that were codes before. Each way of
 * sealing here keeps those from gaining error a second time. */
#include "sealing.h"

#include <stdlib.h>
#include <string.h>

#include "host/host.h"

/* One head of a page, as float32. */
typedef struct head_job {
    const side *side;
    tq_tiled_page tiled;
    int64_t dim;
    float *rows;    /* [PAGE][dim]: what is to be sealed */
    float *decoded; /* the same shape */
    float *means;   /* [2][dim] */
} head_job;

typedef tq_status sealing_call(tq_context *, const tq_seal_tiled_args *, const tq_launch *,
                               tq_error *);

static bool seal_with(sealing_call *call, const side *s, const tq_tiled_page *tiled, int64_t first,
                      int64_t count, tq_rows rows) {
    tq_seal_tiled_args args = {.size = sizeof args,
                               .kv_heads = 1,
                               .key_dim = s->layer->sides[KEYS].dim,
                               .value_dim = s->layer->sides[VALUES].dim,
                               .pages = tiled,
                               .first = first,
                               .count = count};
    *(s->kind == KEYS ? &args.keys : &args.values) = rows;
    return call(context, &args, NULL, NULL) == TQ_OK;
}

/* Codes that sealing has accepted always decode. */
static void decode_into(const side *s, const tq_tiled_page *tiled, int64_t first, int64_t count,
                        tq_mutable_rows rows) {
    tq_decode_tiled_args args = {.size = sizeof args,
                                 .kv_heads = 1,
                                 .key_dim = s->layer->sides[KEYS].dim,
                                 .value_dim = s->layer->sides[VALUES].dim,
                                 .pages = tiled,
                                 .first = first,
                                 .count = count};
    *(s->kind == KEYS ? &args.keys : &args.values) = rows;
    tq_decode_tiled(context, &args, NULL, NULL);
}

static int64_t head_offset(const side *s, int64_t head) { return head * s->dim * 2; }

void decode_rows(const side *s, int64_t p, int64_t first, int64_t count, uint8_t *to) {
    for (int64_t head = 0; head < s->layer->heads; head++) {
        const tq_tiled_page tiled = tiled_page_of(s->layer, p, head);
        const int64_t at = head_offset(s, head);
        decode_into(
            s, &tiled, first, count,
            (tq_mutable_rows){to + at, count * s->row_bytes - at, TQ_FORMAT_F16, s->row_bytes});
    }
}

void copy_codes(const side *s, int64_t from, int64_t to) {
    for (int64_t head = 0; head < s->layer->heads; head++) {
        const tq_tiled_page source = tiled_page_of(s->layer, from, head);
        const int64_t value_dim = s->layer->sides[VALUES].dim;
        const tq_format format = s->kind == KEYS ? source.key_format : source.value_format;
        const int64_t bytes = tq_tiled_page_bytes(format, format, s->dim, s->dim) / 2;
        const int64_t keys_at =
            tq_tiled_page_bytes(source.value_format, source.value_format, value_dim, value_dim) / 2;
        const int64_t at = s->kind == KEYS ? keys_at : 0;
        memcpy((uint8_t *)tiled_page_of(s->layer, to, head).data + at, (uint8_t *)source.data + at,
               (size_t)bytes);
    }
}

static bool seal_floats(sealing_call *call, const head_job *job, const float *rows, int64_t first,
                        int64_t count) {
    const tq_rows given = {rows + first * job->dim, count * job->dim * (int64_t)sizeof *rows,
                           TQ_FORMAT_F32};
    return seal_with(call, job->side, &job->tiled, first, count, given);
}

/* As the host gets them: rounded to float16. */
static void decode_floats(const head_job *job, uint16_t *halves) {
    const int64_t count = PAGE * job->dim;
    decode_into(job->side, &job->tiled, 0, PAGE,
                (tq_mutable_rows){halves, 2 * count, TQ_FORMAT_F16});
    ggml.fp16_to_fp32_row(halves, job->decoded, count);
}

static void average(const float *rows, int64_t dim, float *means) {
    memset(means, 0, (size_t)dim * sizeof *means);
    for (int64_t row = 0; row < PAGE; row++) {
        for (int64_t c = 0; c < dim; c++) means[c] += rows[row * dim + c] / PAGE;
    }
}

/* The mean of a decoded page is a little off the stored one, and sealing it again would move every
 * row by that much, the same way each time. A trial seal shows the drift. Taking it off all but
 * gives the stored means, about which the rows find their old codes. */
static bool seal_restored(const head_job *job, uint16_t *halves) {
    if (!seal_floats(tq_seal_tiled, job, job->rows, 0, PAGE)) return false;
    decode_floats(job, halves);
    const int64_t count = PAGE * job->dim;
    for (int64_t i = 0; i < count; i++) job->decoded[i] -= job->rows[i];
    average(job->decoded, job->dim, job->means);
    for (int64_t i = 0; i < count; i++) job->decoded[i] = job->rows[i] - job->means[i % job->dim];
    return seal_floats(tq_seal_tiled, job, job->decoded, 0, PAGE) &&
           seal_floats(tq_replace_tiled_rows, job, job->rows, 0, PAGE);
}

static bool has_changed(const head_job *job, int64_t row) {
    const int64_t at = row * job->dim;
    for (int64_t c = 0; c < job->dim; c++) {
        if (job->rows[at + c] != job->decoded[at + c]) return true;
    }
    return false;
}

/* A row's squared error is in proportion to this. */
static float squared_distance(const head_job *job, int64_t row, const float *means) {
    const uint16_t *balance = job->side->kind == KEYS ? job->tiled.balance : NULL;
    float sum = 0;
    for (int64_t c = 0; c < job->dim; c++) {
        const uint32_t bits = balance ? (uint32_t)balance[c] << 16 : 0x3F800000;
        float factor;
        memcpy(&factor, &bits, sizeof factor);
        const float difference = (job->rows[row * job->dim + c] - means[c]) / factor;
        sum += difference * difference;
    }
    return sum;
}

/* Keeping the stored means spares the unchanged rows, but they may suit the changed ones badly:
 * those of another conversation, or keys that a shift has turned. */
static bool keeps_means(const head_job *job, const bool changed[PAGE]) {
    float *stored = job->means, *fresh = job->means + job->dim;
    average(job->decoded, job->dim, stored);
    average(job->rows, job->dim, fresh);
    float error_if_kept = 0, error_if_not = 0;
    for (int64_t row = 0; row < PAGE; row++) {
        error_if_kept += changed[row] ? squared_distance(job, row, stored) : 0;
        error_if_not += squared_distance(job, row, fresh);
    }
    return memchr(changed, false, PAGE) && error_if_kept <= error_if_not;
}

static bool replace_changed(const head_job *job, const bool changed[PAGE]) {
    for (int64_t first = 0, end; first < PAGE; first = end) {
        for (end = first + 1; end < PAGE && changed[end] == changed[first];) end++;
        if (changed[first] &&
            !seal_floats(tq_replace_tiled_rows, job, job->rows, first, end - first)) {
            return false;
        }
    }
    return true;
}

static bool seal_again(const head_job *job, const page *known, uint16_t *halves) {
    if (known->state != EXACT) {
        bool changed[PAGE];
        decode_floats(job, halves);
        for (int64_t row = 0; row < PAGE; row++) changed[row] = has_changed(job, row);
        if (!memchr(changed, true, PAGE)) return true;
        if (keeps_means(job, changed)) return replace_changed(job, changed);
    }
    if (known->is_restored) return seal_restored(job, halves);
    return seal_floats(tq_seal_tiled, job, job->rows, 0, PAGE);
}

static bool encode_again(const side *s, int64_t p) {
    const int64_t count = PAGE * s->dim;
    float *memory = malloc((size_t)(2 * count + 2 * s->dim) * sizeof(float));
    uint16_t *halves = malloc((size_t)count * sizeof *halves);
    bool is_sealed = memory && halves;
    for (int64_t head = 0; is_sealed && head < s->layer->heads; head++) {
        const head_job job = {s,
                              tiled_page_of(s->layer, p, head),
                              s->dim,
                              memory,
                              memory + count,
                              memory + 2 * count};
        for (int64_t row = 0; row < PAGE; row++) {
            const uint8_t *from = rows_of(s, p) + row * s->row_bytes + head_offset(s, head);
            ggml.fp16_to_fp32_row((const uint16_t *)from, job.rows + row * s->dim, s->dim);
        }
        is_sealed = seal_again(&job, &s->pages[p], halves);
    }
    free(memory);
    free(halves);
    return is_sealed;
}

bool encode_rows(const side *s, int64_t p) {
    if (s->pages[p].state != EXACT || s->pages[p].is_restored) return encode_again(s, p);
    for (int64_t head = 0; head < s->layer->heads; head++) {
        const tq_tiled_page tiled = tiled_page_of(s->layer, p, head);
        const int64_t at = head_offset(s, head);
        const tq_rows rows = {rows_of(s, p) + at, page_row_bytes(s) - at, TQ_FORMAT_F16,
                              s->row_bytes};
        if (!seal_with(tq_seal_tiled, s, &tiled, 0, PAGE, rows)) return false;
    }
    return true;
}
