/* The second stage: from scores to logits. */
#include <math.h>

#include "cpu/attention/chunk.h"

static tq_interval slots_in_reach(const tq_chunk_row *row, const tq_tokens *tokens) {
    const tq_interval held = {tq_min(tokens->first, tokens->count), tokens->count};
    return tq_overlap(held, tq_tokens_within(row->reach, (int)tokens->position, tokens->count));
}

bool tq_row_sees(const tq_chunk *chunk, int row, const tq_tokens *tokens, int slot) {
    const tq_interval reach = slots_in_reach(&chunk->rows[row], tokens);
    const float *bias = chunk->biases[row];
    return tq_contains(reach, slot) && !(bias && bias[slot] == -INFINITY);
}

static void load_mask(const tq_chunk *chunk, const tq_chunk_row *row, int64_t position, int count,
                      float *bias) {
    const tq_kernel_rows *mask = &chunk->batch->mask;
    const uint8_t *entries = tq_kernel_row_at(mask, row->head, chunk->sequence->start + row->query);
    const int format = mask->format;
    if (format == TQ_BOOLEAN_MASK) {
        for (int t = 0; t < count; t++) bias[t] = entries[position + t] ? 0.0f : -INFINITY;
        return;
    }
    chunk->kernels->load_floats(format, entries + position * (tq_bits(format) / 8), count, bias);
}

/* Gives false for NaN or +infinity. */
static bool mark_seen(const float *bias, tq_interval reach, bool *hidden) {
    int illegal = 0;
    for (int t = reach.begin; t < reach.end; t++) {
        illegal |= !(bias[t] < INFINITY);
        hidden[t] &= bias[t] == -INFINITY;
    }
    return !illegal;
}

/* A product that overflows must not hide its key. */
static void scale_mask(float *bias, tq_interval reach, float factor) {
    for (int t = reach.begin; t < reach.end; t++) {
        if (bias[t] != -INFINITY) bias[t] = tq_saturate(bias[t] * factor, tq_largest_value(TQ_F32));
    }
}

static tq_fault read_mask_row(tq_chunk *chunk, int r, tq_tokens *tokens) {
    const tq_chunk_row *row = &chunk->rows[r];
    const tq_interval reach = slots_in_reach(row, tokens);
    const int count = reach.end - reach.begin;
    float *bias = chunk->bias_storage[r];
    load_mask(chunk, row, tokens->position + reach.begin, count, bias + reach.begin);
    if (chunk->kernels->largest_magnitude(bias + reach.begin, count) == 0) {
        memset(tokens->hidden + reach.begin, false, (size_t)count);
        return 0;
    }
    if (!mark_seen(bias, reach, tokens->hidden)) return tq_row_fault(chunk, r, TQ_FAULT_MASK);
    if (chunk->batch->mask_scales) scale_mask(bias, reach, chunk->batch->mask_scales[row->head]);
    chunk->biases[r] = bias;
    return 0;
}

static void point_hidden_at(const tq_tokens *tokens, int seen, tq_token_side *side) {
    if (side->tiles) return;
    side->list.count = tokens->slots;
    for (int t = 0; t < tokens->slots; t++) {
        if (tq_is_hidden(tokens, t)) side->list.rows[t] = side->list.rows[seen];
    }
}

static void skip_hidden(tq_tokens *tokens) {
    const bool *seen = memchr(tokens->hidden, false, (size_t)tokens->count);
    if (!seen) {
        tokens->count = 0;
        return;
    }
    if (!tokens->is_readable) return;
    while (tokens->hidden[tokens->count - 1]) tokens->count--;
    if (!tokens->keys.tiles && !tokens->values.tiles)
        tokens->slots = tq_pad_to_strip(tokens->count);
    point_hidden_at(tokens, (int)(seen - tokens->hidden), &tokens->keys);
    point_hidden_at(tokens, (int)(seen - tokens->hidden), &tokens->values);
}

tq_fault tq_read_masks(tq_chunk *chunk, tq_tokens *tokens) {
    const tq_batch *batch = chunk->batch;
    const bool has_mask = batch->mask.data != NULL;
    if (!has_mask && tokens->first == 0) return 0;
    for (int r = 0; r < chunk->row_count; r++) chunk->biases[r] = NULL;
    tokens->may_hide = true;
    memset(tokens->hidden, has_mask, sizeof tokens->hidden);
    memset(tokens->hidden, true, (size_t)tokens->first);

    const bool heads_agree = batch->mask.head_stride == 0 && !batch->mask_scales;
    for (int r = 0; has_mask && r < chunk->row_count; r++) {
        if (heads_agree && r > 0 && chunk->rows[r].query == chunk->rows[r - 1].query) {
            chunk->biases[r] = chunk->biases[r - 1];
            continue;
        }
        const tq_fault fault = read_mask_row(chunk, r, tokens);
        if (fault) return fault;
    }
    if (memchr(tokens->hidden, true, (size_t)tokens->slots)) skip_hidden(tokens);
    return 0;
}

/* Distances are below 2^32. Up to 2^24 they are exact. */
static void add_alibi(float *logits, tq_interval reach, int64_t first_distance, float slope) {
    const float first = (float)first_distance;
    for (int t = reach.begin; t < reach.end; t++) logits[t] -= slope * fabsf(first - (float)t);
}

void tq_apply_masks(tq_chunk *chunk, const tq_tokens *tokens) {
    const tq_batch *batch = chunk->batch;
    for (int r = 0; r < chunk->row_count; r++) {
        const tq_chunk_row *row = &chunk->rows[r];
        const tq_interval reach = slots_in_reach(row, tokens);
        const float *bias = chunk->biases[r];
        float *logits = chunk->scores[r];
        if (batch->softcap > 0.0f) chunk->kernels->softcap(logits, tokens->slots, batch->softcap);
        if (batch->alibi_slopes) {
            add_alibi(logits, reach, row->position - tokens->position,
                      batch->alibi_slopes[row->head]);
        }
        if (bias) {
            for (int t = reach.begin; t < reach.end; t++) logits[t] += bias[t];
        }
        for (int t = 0; t < reach.begin; t++) logits[t] = -INFINITY;
        for (int t = reach.end; t < tokens->slots; t++) logits[t] = -INFINITY;
    }
}
