// The kernel with which a cache takes in tokens: it copies keys and values, and observes queries.
#pragma once

#include "format/balance.h"
#include "kernels/transform.h"

namespace tq::gpu {

constexpr int kAppendThreads = 256;
constexpr int kAppendWarps = kAppendThreads / kWarp;
constexpr int kAppendRows = kAppendThreads / kOctet;

// The grid is cut in three, for the two transfers, with an octet for each row, and for the queries,
// with a warp for each channel.
struct AppendArgs : tq_gpu_append {
    int ends[2]; // of each transfer's thread blocks
};

TQ_DEVICE void transfer_row(const tq_gpu_transfer &transfer, int64_t index, uint64_t *fault) {
    const int64_t last = transfer.heads * transfer.count - 1;
    const int64_t head = tq_min(index, last) / transfer.count;
    const int64_t row = tq_min(index, last) - head * transfer.count;
    const int dim = transfer.dim;
    uint32_t largest = 0;
    for (int first = 0; first < dim; first += TQ_BLOCK) {
        const auto slice = load_slice<OctetSlice<TQ_BLOCK>>(row_at(transfer.from, head, row),
                                                            transfer.from.format, first, dim);
        largest = tq_max(largest, largest_magnitude(slice));
        if (index <= last)
            store_slice(row_at(transfer.to, head, row), transfer.to.format, first, dim, slice);
    }
    if (largest >= transfer.limit) {
        report(fault, largest >= TQ_INFINITY_BITS ? transfer.fault : transfer.too_big, head, row);
    }
}

// Of one token's queries, in one channel of one KV head.
TQ_DEVICE float group_energy(const tq_gpu_append &args, int kv_head, int64_t token, int channel) {
    constexpr int kBatch = 4; // loads in flight
    const int group = args.group;
    const int end = (kv_head + 1) * group;
    float energy = 0.0f;
    for (int base = end - group; base < end; base += kBatch) {
        uint32_t bits[kBatch] = {};
        TQ_UNROLL
        for (int i = 0; i < kBatch; i++) {
            if (base + i >= end) continue;
            bits[i] =
                load_bits(row_at(args.queries, base + i, token), args.queries.format, channel);
        }
        TQ_UNROLL
        for (int i = 0; i < kBatch; i++) {
            const float value = widen(bits[i], args.queries.format);
            if (!tq_is_finite(value)) report(args.fault, TQ_FAULT_QUERY, base + i, token);
            energy += tq_query_energy(tq_flush(value) * args.scale);
        }
    }
    return energy;
}

// The lanes read 32 tokens at once, but the format adds them in order.
TQ_DEVICE void observe_channel(const tq_gpu_append &args, int index) {
    const int dim = args.key_dim;
    if (index >= args.kv_heads * dim) return;
    float sum = lane_index() == 0 ? args.previous_sums[index] : 0.0f;
    for (int64_t base = 0; base < args.query_count; base += kWarp) {
        const int count = static_cast<int>(tq_min<int64_t>(args.query_count - base, kWarp));
        float energy = 0.0f;
        if (lane_index() < count) {
            energy = group_energy(args, index / dim, base + lane_index(), index % dim);
        }
        for (int lane = 0; lane < count; lane++) sum += shuffle(energy, lane);
    }
    if (lane_index() == 0) args.query_sums[index] = sum;
}

TQ_KERNEL(kAppendThreads, 1) append_kernel(TQ_KERNEL_ARGUMENT AppendArgs args) {
    const int part = block_index() < args.ends[0] ? 0 : block_index() < args.ends[1] ? 1 : 2;
    const int block = block_index() - (part == 0 ? 0 : args.ends[part - 1]);

    await_earlier_kernels();
    if (part < 2) {
        transfer_row(args.transfers[part], int64_t{block} * kAppendRows + thread_index() / kOctet,
                     args.fault);
    } else {
        observe_channel(args, block * kAppendWarps + uniform_warp_index());
    }
}

} // namespace tq::gpu
