// What an engine's batch may hold beside good requests: bad numbers, and padding.
#pragma once

#include "format/walk.h"
#include "kernels/rows.h"

namespace tq::gpu {

// Every thread of a grid calls it. Other code skips a bad request in silence.
TQ_DEVICE void report_bad_requests(const tq_batch &batch, int threads) {
    if (!tq_is_in_pools(&batch)) return;
    TQ_NO_UNROLL
    for (int64_t request = int64_t{block_index()} * threads + thread_index();
         request < batch.requests; request += int64_t{block_count()} * threads) {
        if (tq_sequence_in_pools(&batch, static_cast<int>(request)).count == TQ_BAD_REQUEST) {
            report(batch.fault, TQ_FAULT_REQUEST, request, 0);
        }
    }
}

TQ_DEVICE void clear_lse(const tq_batch &batch, int head, int token) {
    if (batch.first.lse)
        batch.first.lse[int64_t{head} * batch.first.lse_stride + token] = -INFINITY;
}

// Every thread of a grid calls it, once earlier kernels are done. A warp clears a row at a time.
TQ_DEVICE void clear_padding(const tq_batch &batch, int warps) {
    const tq_interval real = tq_real_tokens(&batch);
    const int real_count = tq_max(real.end - real.begin, 0);
    const int heads = batch.kv_heads * batch.group;
    const tq_kernel_rows &output = batch.first.output;
    TQ_NO_UNROLL
    for (int64_t index = int64_t{block_index()} * warps + warp_index();
         index < int64_t{batch.tokens - real_count} * heads;
         index += int64_t{block_count()} * warps) {
        const int nth = static_cast<int>(index) / heads;
        const int head = static_cast<int>(index) - nth * heads;
        const int token = nth < real.begin ? nth : nth + real_count;
        if (lane_index() == 0) clear_lse(batch, head, token);
        uint8_t *row = row_at(output, head, token);
        TQ_NO_UNROLL
        for (int i = lane_index(); i < batch.value_dim; i += kWarp) {
            store_value(row, output.format, i, 0.0f);
        }
    }
}

// Returns whether the stretch has memory.
TQ_DEVICE bool check_block(const tq_batch &batch, int request, const tq_page_view &stretch) {
    if (stretch.fault == TQ_FAULT_BLOCK)
        report(batch.fault, TQ_FAULT_BLOCK, request, stretch.entry);
    return stretch.values.data != nullptr;
}

} // namespace tq::gpu
