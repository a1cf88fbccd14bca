/* Taking tokens into a cache: storing their rows, and observing their queries. */
#include "cpu/sides.h"

uint32_t tq_store_row(const tq_kernels *kernels, int from_format, const uint8_t *from,
                      int to_format, uint8_t *to, int dim, uint32_t limit) {
    for (int first = 0; first < dim; first += TQ_BLOCK) {
        const int width = tq_min(TQ_BLOCK, dim - first);
        _Alignas(64) float values[TQ_BLOCK];
        kernels->load_floats(from_format, from + tq_bytes_per_row(from_format, first), width,
                             values);
        const uint32_t largest = kernels->largest_magnitude(values, width);
        if (largest >= limit) return largest;
        kernels->store_floats(to_format, values, width, to + tq_bytes_per_row(to_format, first));
    }
    return 0;
}

static tq_fault transfer_rows(const tq_kernels *kernels, const tq_transfer *transfer,
                              tq_share share) {
    if (!transfer->from.data) return 0;
    const tq_range rows = tq_share_of(share, transfer->count);
    for (int64_t head = 0; head < transfer->heads; head++) {
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const uint32_t refused = tq_store_row(
                kernels, (int)transfer->from.format, tq_row_at(&transfer->from, head, row),
                (int)transfer->to.format, tq_mutable_row_at(&transfer->to, head, row),
                (int)transfer->dim, transfer->limit);
            if (!refused) continue;
            return tq_make_fault(refused < TQ_INFINITY_BITS ? transfer->too_big : transfer->fault,
                                 head, row);
        }
    }
    return 0;
}

/* Adds to up to a block of one KV head's sums, from channel `first` on. */
static tq_fault observe_block(const tq_kernels *kernels, const tq_observe_args *args,
                              int64_t kv_head, int first, float *sums) {
    const int width = (int)tq_min(TQ_BLOCK, args->key_dim - first);
    const int format = (int)args->queries.format;
    const int64_t group = args->query_heads / args->kv_heads;
    for (int64_t token = 0; token < args->query_count; token++) {
        float energy[TQ_BLOCK];
        memset(energy, 0, (size_t)width * sizeof *energy);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const uint8_t *row = tq_row_at(&args->queries, head, token);
            _Alignas(64) float query[TQ_BLOCK];
            kernels->load_floats(format, row + tq_bytes_per_row(format, first), width, query);
            if (kernels->largest_magnitude(query, width) >= TQ_INFINITY_BITS) {
                return tq_make_fault(TQ_FAULT_QUERY, head, token);
            }
            for (int c = 0; c < width; c++) {
                energy[c] += tq_query_energy(tq_flush(query[c]) * args->scale);
            }
        }
        for (int c = 0; c < width; c++) sums[c] += energy[c];
    }
    return 0;
}

static tq_fault observe(const tq_kernels *kernels, const tq_append_args *args, tq_share share) {
    const tq_observe_args *call = &args->observe;
    if (call->query_count == 0) return 0;
    const tq_range heads = tq_share_of(share, call->kv_heads);
    for (int64_t head = heads.begin; head < heads.end; head++) {
        float *sums = call->query_sums + head * call->key_dim;
        memmove(sums, args->previous_sums + head * call->key_dim,
                (size_t)call->key_dim * sizeof *sums);
        for (int first = 0; first < call->key_dim; first += TQ_BLOCK) {
            const tq_fault fault = observe_block(kernels, call, head, first, sums + first);
            if (fault) return fault;
        }
    }
    return 0;
}

tq_fault tq_cpu_append(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_append_args *call = args;
    tq_fault fault = transfer_rows(kernels, &call->transfers[0], share);
    if (!fault) fault = transfer_rows(kernels, &call->transfers[1], share);
    return fault ? fault : observe(kernels, call, share);
}
