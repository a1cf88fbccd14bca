/* Moving data: plain copies, and taking tokens into a window. */
#include "kernels/batch.metal"

/* A blit would need offsets and sizes that are multiples of four. */
kernel void copy_bytes(constant tq_mtl_copy &args [[buffer(0)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint rank [[thread_index_in_threadgroup]]) {
    const int64_t first = (int64_t(group.x) * TQ_MTL_THREADS + rank) * TQ_MTL_COPY_BYTES;
    const int64_t bytes = min(args.bytes - first, int64_t(TQ_MTL_COPY_BYTES));
    const uint64_t to = args.to + uint64_t(first);
    const uint64_t from = args.from + uint64_t(first);
    if (bytes == TQ_MTL_COPY_BYTES && (to | from) % TQ_MTL_COPY_BYTES == 0) {
        at<uint4>(to)[0] = at<const uint4>(from)[0];
        return;
    }
    for (int64_t i = 0; i < bytes; i++) at<uchar>(to)[i] = at<const uchar>(from)[i];
}

/* A SIMD group calls this. Returns the magnitude that this thread has refused, or 0. */
inline uint move_row(uint64_t to, int to_format, uint64_t from, int from_format, int dim,
                     uint limit, int lane) {
    for (int first = lane * TQ_MTL_QUARTET; first < dim; first += TQ_BLOCK) {
        const float4 quartet = load_quartet(from, from_format, first, dim);
        if (largest_magnitude(quartet) >= limit) return largest_magnitude(quartet);
        store_quartet(to, to_format, first, dim, quartet);
    }
    return 0;
}

inline void transfer_row(constant tq_gpu_transfer &transfer, uint64_t fault, int head, int64_t row,
                         int lane) {
    const uint refused = move_row(row_address(transfer.to, head, row), transfer.to.format,
                                  row_address(transfer.from, head, row), transfer.from.format,
                                  transfer.dim, transfer.limit, lane);
    if (refused == 0) return;
    report(fault, refused < TQ_INFINITY_BITS ? transfer.too_big : transfer.fault, head, row);
}

/* One thread takes a channel through all the tokens, because the order of the sum is fixed. */
inline void observe_channel(constant tq_gpu_append &args, int kv_head, int channel) {
    const int index = kv_head * args.key_dim + channel;
    float sum = at<const float>(args.previous_sums)[index];
    for (int64_t query = 0; query < args.query_count; query++) {
        float energy = 0.0f;
        for (int head = kv_head * args.group; head < (kv_head + 1) * args.group; head++) {
            const float value =
                load_value(row_address(args.queries, head, query), args.queries.format, channel);
            if (!tq_is_finite(value)) report(args.fault, TQ_FAULT_QUERY, head, query);
            energy = energy + tq_query_energy(tq_flush(value) * args.scale);
        }
        sum = sum + energy;
    }
    at<float>(args.query_sums)[index] = sum;
}

/* Layers 0 and 1 of the grid are the transfers, as groups of rows by heads. Layer 2 observes the
 * queries, as groups of channels by KV heads. */
kernel void append_tokens(constant tq_gpu_append &args [[buffer(0)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint rank [[thread_index_in_threadgroup]]) {
    const int head = int(group.y);
    if (group.z == 2) {
        const int64_t channel = int64_t(group.x) * TQ_MTL_THREADS + rank;
        if (head < args.kv_heads && channel < args.key_dim) {
            observe_channel(args, head, int(channel));
        }
        return;
    }
    constant tq_gpu_transfer &transfer = args.transfers[group.z];
    const int64_t row = int64_t(group.x) * TQ_MTL_SIMD_GROUPS + rank / TQ_MTL_SIMD_WIDTH;
    if (head < transfer.heads && row < transfer.count) {
        transfer_row(transfer, args.fault, head, row, int(rank % TQ_MTL_SIMD_WIDTH));
    }
}

/* A SIMD group for each row. The grid is groups of tokens by KV heads by sides. */
kernel void append_batch(constant tq_mtl_batch &args [[buffer(0)]],
                         uint3 group [[threadgroup_position_in_grid]],
                         uint rank [[thread_index_in_threadgroup]]) {
    constant tq_batch &batch = args.batch;
    const int64_t token = int64_t(group.x) * TQ_MTL_SIMD_GROUPS + rank / TQ_MTL_SIMD_WIDTH;
    const Owner owner = open_token(batch, token, int(group.y));
    if (owner.sequence.count == 0) return;
    const int row = int(token) - owner.sequence.start;
    const tq_place place =
        tq_exact_place(&batch, owner.sequence, int(owner.sequence.position) + row);
    const tq_page_view stretch = stretch_at(batch, owner, place);
    if (stretch.values.data == 0) return;

    const bool is_key = int(group.z) == TQ_KEYS;
    const tq_side to = is_key ? stretch.keys : stretch.values;
    const tq_side from =
        tq_rows_of_head(is_key ? owner.sequence.keys : owner.sequence.values, owner.head, row);
    const uint refused =
        move_row(to.data + uint64_t(place.tokens.begin * to.stride), to.format, from.data,
                 from.format, is_key ? batch.key_dim : batch.value_dim,
                 is_key ? batch.key_limit : batch.value_limit, int(rank % TQ_MTL_SIMD_WIDTH));
    if (refused == 0) return;
    report(tq_fault_of(&batch, owner.request), fault_of(int(group.z), refused < TQ_INFINITY_BITS),
           owner.head, token);
}
