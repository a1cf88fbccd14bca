// The sums by which a cache's guard judges a page: those of tq_measure_keys, in its order. A thread
// takes one channel of one head.
#pragma once

#include "format/pages.h"
#include "kernels/rows.h"

namespace tq::gpu {

constexpr int kSumThreads = 64;

struct KeySumArgs {
    tq_kernel_rows keys;
    double *sums;
    int heads;
    int dim;
};

TQ_KERNEL(kSumThreads, 1) sum_keys_kernel(TQ_KERNEL_ARGUMENT KeySumArgs args) {
    constexpr int kBatch = 16; // loads in flight
    const int index = block_index() * kSumThreads + thread_index();
    const int head = index / args.dim;
    const int channel = index % args.dim;
    if (head >= args.heads) return;
    double sum = 0.0;
    double squares = 0.0;
    TQ_NO_UNROLL
    for (int base = 0; base < TQ_PAGE; base += kBatch) {
        uint32_t bits[kBatch];
        TQ_UNROLL
        for (int i = 0; i < kBatch; i++) {
            bits[i] = load_bits(row_at(args.keys, head, base + i), args.keys.format, channel);
        }
        TQ_UNROLL
        for (int i = 0; i < kBatch; i++) {
            const double key = tq_flush(widen(bits[i], args.keys.format));
            sum += key;
            squares += key * key;
        }
    }
    double *own = args.sums + int64_t{2} * head * args.dim + channel;
    own[0] = sum;
    own[args.dim] = squares;
}

} // namespace tq::gpu
