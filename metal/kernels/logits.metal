/* The first stage of attention: each thread makes one token's logits, for all the rows. */
#include "kernels/workspace.metal"

inline float head_option(uint64_t options, int head, float absent) {
    return options != 0 ? at<const float>(options)[head] : absent;
}

inline float mask_bias(constant tq_batch &batch, int head, int query, int64_t position,
                       uint64_t fault) {
    const uint64_t row = row_address(batch.mask, head, query);
    if (batch.mask.format == TQ_BOOLEAN_MASK) {
        return at<const uchar>(row)[position] != 0 ? 0.0f : -INFINITY;
    }
    const float entry = load_value(row, batch.mask.format, int(position));
    if (entry == -INFINITY) return entry;
    if (!tq_is_finite(entry)) report(fault, TQ_FAULT_MASK, head, query);
    return entry * head_option(batch.mask_scales, head, 1.0f);
}

/* What is added to a score; minus infinity if the key is hidden. */
inline float logit_bias(constant tq_batch &batch, threadgroup const Query &query, int position,
                        uint64_t fault) {
    if (!in_reach(query, position)) return -INFINITY;
    const float masked =
        batch.mask.data != 0 ? mask_bias(batch, query.head, query.token, position, fault) : 0.0f;
    if (batch.alibi_slopes == 0 || masked == -INFINITY) return masked;
    const int64_t age = int64_t(query.position) - position;
    return masked - at<const float>(batch.alibi_slopes)[query.head] * fabs(float(age));
}

/* Brings one block of a query into the space of the keys' plane, unless it is still there from the
 * last stretch. A SIMD group calls this. */
template <int ROWS>
inline void prepare_query(constant tq_batch &batch, threadgroup Workspace<ROWS> &work, int row,
                          Tokens tokens, int plane, bool is_prepared, Place place) {
    const float4 query = load_query(batch, work.rows[row], place);
    const bool is_used = work.rows[row].head >= 0;
    if (is_used && plane == 0 && has_means(tokens, TQ_KEYS)) {
        const float4 means = load_means(tokens.keys, batch.key_dim, place);
        const float sum = tree(query * means, place);
        threadgroup float &score = work.softmax[row].mean_score;
        if (place.quartet == 0) score = place.block == 0 ? sum : score + sum;
    }
    if (is_prepared) return;
    work.queries[row][place.quartet] = is_used && tq_is_quantized(tokens.keys.format)
                                           ? rotate_query(batch, query, tokens, plane, place)
                                           : query;
}

template <int ROWS>
inline void add_products(threadgroup const Workspace<ROWS> &work, float4 key, int quartet,
                         thread float *sums) {
    UNROLLED for (int row = 0; row < ROWS; row++) {
        sums[row] = add_dot(sums[row], key, work.queries[row][quartet]);
    }
}

/* Adds one plane of one block to the scores. */
template <int ROWS>
inline void score_block(constant tq_batch &batch, threadgroup const Workspace<ROWS> &work,
                        Tokens tokens, int token, int index, Place place, thread float *scores) {
    const int format = tokens.keys.format;
    const uint64_t key = token_address(tokens.keys, token);
    float sums[ROWS] = {};
    float scale = 1.0f;
    if (has_tiles(tokens, TQ_KEYS)) {
        const Tiles tiles = key_tiles(batch, tokens, place.block);
        for (int quartet = 0; quartet < team_width(place); quartet++) {
            const uint codes = load_quad_at<uint>(tiles, token, quartet * TQ_MTL_QUARTET);
            add_products(work, unpack_inputs(work.centroids, codes, tiles.bits), quartet, sums);
        }
        scale = load_scale(tiles, token) * tiles.factor;
    } else if (tq_is_quantized(format)) {
        const uint64_t block = block_address(key, format, place.block);
        const Plane plane = open_plane(block, format, place.size, index);
        for (int quartet = 0; quartet < team_width(place); quartet++) {
            add_products(work, unpack_quartet(work.centroids, plane, quartet), quartet, sums);
        }
        scale = plane.scale * plane.factor;
    } else {
        for (int quartet = 0; quartet < team_width(place); quartet++) {
            const int first = place.block * TQ_BLOCK + quartet * TQ_MTL_QUARTET;
            add_products(work, load_quartet(key, format, first, batch.key_dim), quartet, sums);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++) scores[row] = fma(sums[row], scale, scores[row]);
}

template <int ROWS>
inline void score_token(constant tq_batch &batch, threadgroup Workspace<ROWS> &work, Tokens tokens,
                        int token, bool is_prepared, thread float *scores) {
    for (int block = 0; block < tq_block_count(batch.key_dim); block++) {
        const Place place = place_in(batch.key_dim, block, token % TQ_MTL_SIMD_WIDTH);
        for (int plane = 0; plane < tq_planes_per_block(tokens.keys.format); plane++) {
            if (block + plane > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
            for (int row = token / TQ_MTL_SIMD_WIDTH; row < ROWS && in_team(place);
                 row += TQ_MTL_SIMD_GROUPS) {
                prepare_query(batch, work, row, tokens, plane, is_prepared, place);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
            if (work.seen[token]) score_block(batch, work, tokens, token, plane, place, scores);
        }
    }
}

/* Leaves the token's biases in `weights`, and returns whether any row sees it. */
template <int ROWS>
inline bool find_biases(constant tq_batch &batch, threadgroup Workspace<ROWS> &work, Tokens tokens,
                        int token) {
    bool seen = false;
    for (int row = 0; row < ROWS; row++) {
        const float added =
            tq_contains(tokens.held, token)
                ? logit_bias(batch, work.rows[row], tokens.position + token, tokens.fault)
                : -INFINITY;
        row_weights(work, row)[token] = added;
        seen = seen || added != -INFINITY;
    }
    return seen;
}

/* Turns the biases into logits. */
template <int ROWS>
inline void make_logits(constant tq_batch &batch, threadgroup Workspace<ROWS> &work, Tokens tokens,
                        int token, bool is_prepared) {
    float scores[ROWS] = {};
    score_token(batch, work, tokens, token, is_prepared, scores);
    bool finite = true;
    UNROLLED for (int row = 0; row < ROWS; row++) {
        threadgroup float &logit = row_weights(work, row)[token];
        if (logit == -INFINITY) continue;
        const float score =
            scores[row] + (has_means(tokens, TQ_KEYS) ? work.softmax[row].mean_score : 0.0f);
        finite = finite && tq_is_finite(score);
        logit += cap_score(score, batch.softcap);
    }
    if (!finite) blame_key(batch, tokens, token);
}
