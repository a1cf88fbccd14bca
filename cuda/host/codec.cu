// Launches of quantize, dequantize and dot.
#include "host/operations.h"
#include "kernels/codec.h"
#include "kernels/dot.h"

namespace tq::gpu {
namespace {

constexpr int64_t kMostTurns = 1 << 20; // so that a range counts its rows in 32 bits

// How many ways to cut `pieces` of work in each of `columns` columns: for a few times as many
// thread blocks as run at once, so that each sets up seldom, yet all finish close together.
int64_t choose_cuts(int64_t pieces, int64_t columns, int resident) {
    constexpr int kWaves = 4;
    return clamped<int64_t>(kWaves * resident / columns, 1, pieces);
}

tq_status run_codec(void (*kernel)(CodecArgs), void *device, const tq_codec_args &call,
                    const tq_launch *launch, tq_error *error) {
    CodecArgs args = {};
    tq_describe_codec(&call, &args);
    const int columns = tq_block_count(args.dim);
    const auto turns = divide_up<int64_t>(call.count, kCodecRows);
    const int64_t cuts = choose_cuts(turns, columns, multiprocessors(device) * kCodecResidents);
    args.range_rows = kCodecRows * static_cast<int>(tq_min(divide_up(turns, cuts), kMostTurns));
    const int64_t blocks = columns * divide_up<int64_t>(call.count, args.range_rows);
    return run(device, launch, error, [&](const Queue &queue) {
        args.fault = queue.fault;
        return queue.launch(kernel, blocks, kCodecThreads, 0, args);
    });
}

// A launch takes as many blocks of the rows, and then as many queries, as shared memory holds.
tq_status enqueue_dot(const Queue &queue, DotArgs args, int resident) {
    args.fault = queue.fault;
    const int row_blocks = tq_block_count(args.dim);
    for (args.first_block = 0; args.first_block < row_blocks; args.first_block += args.blocks) {
        args.blocks = tq_min(row_blocks - args.first_block, kDotQueryBlocks);
        args.queries_per_group =
            static_cast<int>(tq_min<int64_t>(kDotQueryBlocks / args.blocks, args.query_count));
        const auto groups = divide_up<int64_t>(args.query_count, args.queries_per_group);
        args.groups = static_cast<int>(groups);
        const int64_t blocks =
            groups * choose_cuts(divide_up<int64_t>(args.key_count, kDotThreads), groups, resident);
        TQ_TRY(queue.launch(dot_kernel, blocks, kDotThreads,
                            args.blocks * args.queries_per_group * sizeof(DotQuery), args));
    }
    return TQ_OK;
}

} // namespace

tq_status quantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                   tq_error *error) {
    return run_codec(quantize_kernel, device, *args, launch, error);
}

tq_status dequantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                     tq_error *error) {
    return run_codec(dequantize_kernel, device, *args, launch, error);
}

tq_status dot(void *device, const tq_dot_args *call, const tq_launch *launch, tq_error *error) {
    DotArgs args = {};
    tq_describe_dot(call, &args);
    args.block_bytes = tq_block_bytes(args.keys.format, TQ_BLOCK);
    return run(device, launch, error, [&](const Queue &queue) {
        return enqueue_dot(queue, args, multiprocessors(device) * kDotResidents);
    });
}

} // namespace tq::gpu
