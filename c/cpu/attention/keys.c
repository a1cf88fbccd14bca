/* The first stage: queries against a stretch of keys. */
#include <math.h>

#include "cpu/attention/chunk.h"
#include "cpu/blocks.h"

tq_fault tq_load_queries(tq_chunk *chunk) {
    const tq_batch *batch = chunk->batch;
    const tq_kernel_rows *queries = &chunk->sequence->queries;
    const int dim = batch->key_dim;
    for (int block = 0; block < tq_block_count(dim); block++) {
        const tq_plane plane = tq_plane_of(TQ_F32, dim, NULL, block);
        for (int r = 0; r < chunk->row_count; r++) {
            float *query = chunk->queries[block * chunk->row_count + r];
            const tq_chunk_row *row = &chunk->rows[r];
            tq_load_block(chunk->kernels, &plane, queries->format,
                          tq_kernel_row_at(queries, row->head, row->query), query);
            if (chunk->kernels->largest_magnitude(query, plane.size) >= TQ_INFINITY_BITS) {
                return tq_row_fault(chunk, r, TQ_FAULT_QUERY);
            }
            for (int c = 0; c < plane.size; c++) query[c] *= batch->scale;
        }
    }
    chunk->prepared_format = -1;
    return 0;
}

static float *queries_for(const tq_chunk *chunk, const tq_plane *plane) {
    return chunk->queries[plane->first / TQ_BLOCK * chunk->row_count];
}

/* A page's key is mean + balance * row, so its row meets the query times the balance. */
static void prepare_queries(const tq_chunk *chunk, const uint16_t *balance, const tq_plane *plane,
                            tq_query_block *prepared) {
    _Alignas(64) tq_block_row factors;
    _Alignas(64) tq_block_row balanced;
    if (balance) tq_load_block(chunk->kernels, plane, TQ_BF16, (const uint8_t *)balance, factors);
    for (int r = 0; r < chunk->row_count; r++) {
        const float *query = queries_for(chunk, plane) + r * TQ_BLOCK;
        if (balance) chunk->kernels->multiply(query, factors, plane->size, balanced);
        tq_prepare_query(chunk->kernels, plane, balance ? balanced : query, &prepared[r]);
    }
}

/* Starts each score at the query's product with the page's mean. */
static void score_means(tq_chunk *chunk, const tq_tokens *tokens) {
    const int dim = chunk->batch->key_dim;
    float products[TQ_CHUNK_ROWS];
    memset(products, 0, (size_t)chunk->row_count * sizeof *products);
    for (int block = 0; block < tq_block_count(dim); block++) {
        const tq_plane plane = tq_plane_of(TQ_BF16, dim, NULL, block);
        _Alignas(64) float means[TQ_BLOCK];
        tq_load_block(chunk->kernels, &plane, TQ_BF16, tokens->keys.means, means);
        const float *query = queries_for(chunk, &plane);
        for (int r = 0; r < chunk->row_count; r++, query += TQ_BLOCK) {
            products[r] += chunk->kernels->tree_dot(query, means, plane.size);
        }
    }
    for (int r = 0; r < chunk->row_count; r++) {
        for (int t = 0; t < TQ_PAGE; t++) chunk->scores[r][t] = products[r];
    }
}

tq_fault tq_find_bad_row(const tq_chunk *chunk, const tq_tokens *tokens, const tq_row_list *list,
                         const tq_plane *plane, int kind) {
    for (int t = 0; t < tokens->count; t++) {
        if (tq_is_hidden(tokens, t) || tq_plane_is_finite(chunk->kernels, plane, list->rows[t]))
            continue;
        return tq_make_fault(kind, chunk->kv_head, tokens->position + t);
    }
    return 0;
}

static tq_fault find_bad_key(tq_chunk *chunk, const tq_tokens *tokens) {
    if (tokens->keys.tiles) return tq_find_bad_tiled_key(chunk, tokens);
    const int dim = chunk->batch->key_dim;
    tq_fault fault = 0;
    for (int index = 0; !fault && index < tq_plane_count(tokens->keys.format, dim); index++) {
        const tq_plane plane =
            tq_plane_of(tokens->keys.format, dim, chunk->batch->host_key_rotation, index);
        fault = tq_find_bad_row(chunk, tokens, &tokens->keys.list, &plane, TQ_FAULT_KEY);
    }
    return fault;
}

/* A bad key shows in its scores, so keys are inspected only then. An overflow matters only to a
 * query that sees the key. */
static tq_fault explain_scores(tq_chunk *chunk, const tq_tokens *tokens) {
    const tq_fault fault = find_bad_key(chunk, tokens);
    for (int r = 0; !fault && r < chunk->row_count; r++) {
        for (int t = 0; t < tokens->slots; t++) {
            if (tq_is_finite(chunk->scores[r][t])) continue;
            if (tq_row_sees(chunk, r, tokens, t)) return tq_row_fault(chunk, r, TQ_FAULT_OVERFLOW);
            chunk->scores[r][t] = 0.0f;
        }
    }
    return fault;
}

/* For heads that are too narrow for levels. Says whether all scores are finite. */
static bool score_decoded_blocks(tq_chunk *chunk, const tq_tokens *tokens) {
    const int dim = chunk->batch->key_dim;
    const tq_block_planes block =
        tq_planes_of_block(tokens->keys.format, dim, chunk->batch->host_key_rotation, 0);
    bool finite = true;
    for (int t = 0; t < tokens->slots; t++) {
        _Alignas(64) tq_block_row key = {0};
        const tq_block_fault fault = tq_decode_blocks(chunk->kernels, &block, (tq_row_batch){1},
                                                      tokens->keys.list.rows[t], key);
        for (int c = 0; tokens->balance && c < dim; c++) key[c] *= tq_from_bf16(tokens->balance[c]);
        for (int r = 0; r < chunk->row_count; r++) {
            float score = tokens->keys.means ? chunk->scores[r][t] : 0.0f;
            if (fault.kind) score = NAN;
            for (int c = 0; c < dim; c++) score += chunk->queries[r][c] * key[c];
            chunk->scores[r][t] = score;
            finite &= tq_is_finite(score);
        }
    }
    return finite;
}

/* Says whether all scores are finite. */
static bool score_rows(tq_chunk *chunk, const tq_tokens *tokens) {
    const tq_kernels *kernels = chunk->kernels;
    const tq_row_list *keys = &tokens->keys.list;
    const int format = tokens->keys.format;
    const int dim = chunk->batch->key_dim;
    const int rows = chunk->row_count;
    const bool is_prepared =
        chunk->prepared_format == format && chunk->prepared_balance == tokens->balance;
    if (tokens->keys.means) score_means(chunk, tokens);
    if (tq_is_quantized(format) && dim < TQ_LEAST_DIM_FOR_LEVELS)
        return score_decoded_blocks(chunk, tokens);

    for (int index = 0; index < tq_plane_count(format, dim); index++) {
        const tq_plane plane = tq_plane_of(format, dim, chunk->batch->host_key_rotation, index);
        const bool add = index > 0 || tokens->keys.means;
        if (tq_is_quantized(format)) {
            tq_query_block *prepared = &chunk->query_blocks[index * rows];
            if (!is_prepared) prepare_queries(chunk, tokens->balance, &plane, prepared);
            kernels->score_blocks(&plane, keys, prepared, rows, add, chunk->scores);
        } else {
            tq_float_kernels_for(kernels, &plane, rows)
                ->score(&plane, keys, queries_for(chunk, &plane), rows, add, chunk->scores);
        }
    }
    if (tq_is_quantized(format)) {
        chunk->prepared_format = format;
        chunk->prepared_balance = tokens->balance;
    }

    bool finite = true;
    for (int r = 0; r < rows; r++) {
        finite &= kernels->largest_magnitude(chunk->scores[r], tokens->slots) < TQ_INFINITY_BITS;
    }
    return finite;
}

tq_fault tq_score_keys(tq_chunk *chunk, const tq_tokens *tokens) {
    const bool finite = (tokens->keys.tiles ? tq_score_tiles : score_rows)(chunk, tokens);
    return finite ? 0 : explain_scores(chunk, tokens);
}
