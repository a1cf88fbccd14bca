/* Joining attention over parts of a context, by their log-sum-exps. */
#include <math.h>

#include "cpu/operations.h"

/* The parts' weights are e^(lse - largest) / total. */
typedef struct softmax {
    float largest;
    float total;
} softmax;

static tq_fault weigh_parts(const tq_merge_args *args, int64_t row, softmax *weights) {
    *weights = (softmax){-INFINITY, 0.0f};
    for (int64_t part = 0; part < args->part_count; part++) {
        const float lse = args->parts[part].lse[row];
        if (!(lse < INFINITY)) return tq_make_fault(TQ_FAULT_LSE, part, row);
        weights->largest = fmaxf(weights->largest, lse);
    }
    for (int64_t part = 0; part < args->part_count; part++) {
        const float lse = args->parts[part].lse[row];
        if (lse > -INFINITY) weights->total += expf(lse - weights->largest);
    }
    return 0;
}

static tq_fault merge_block(const tq_kernels *kernels, const tq_merge_args *args, int64_t row,
                            int first, softmax weights) {
    const int width = (int)tq_min(TQ_BLOCK, args->dim - first);
    float sum[TQ_BLOCK] = {0};
    for (int64_t part = 0; part < args->part_count; part++) {
        const float lse = args->parts[part].lse[row];
        if (lse == -INFINITY) continue;
        const tq_rows rows = tq_resolve_rows(args->parts[part].output, args->count, args->dim);
        const int format = (int)rows.format;
        float values[TQ_BLOCK];
        kernels->load_floats(format, tq_row_at(&rows, 0, row) + tq_bytes_per_row(format, first),
                             width, values);
        if (kernels->largest_magnitude(values, width) >= TQ_INFINITY_BITS) {
            return tq_make_fault(TQ_FAULT_INPUT, part, row);
        }
        const float weight = expf(lse - weights.largest) / weights.total;
        for (int i = 0; i < width; i++) sum[i] += weight * values[i];
    }
    const int format = (int)args->output.format;
    kernels->store_floats(format, sum, width,
                          tq_mutable_row_at(&args->output, 0, row) +
                              tq_bytes_per_row(format, first));
    return 0;
}

tq_fault tq_cpu_merge(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_merge_args *call = args;
    const tq_range rows = tq_share_of(share, call->count);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        softmax weights;
        tq_fault fault = weigh_parts(call, row, &weights);
        for (int first = 0; !fault && first < call->dim; first += TQ_BLOCK) {
            fault = merge_block(kernels, call, row, first, weights);
        }
        if (fault) return fault;
        if (call->lse) call->lse[row] = weights.largest + logf(weights.total);
    }
    return 0;
}
