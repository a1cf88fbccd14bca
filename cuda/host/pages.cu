// Launches of append, and of the guard's sums.
#include "host/operations.h"
#include "kernels/append.h"
#include "kernels/key_sums.h"

namespace tq::gpu {

tq_status append(void *device, const tq_append_args *work, const tq_launch *launch,
                 tq_error *error) {
    AppendArgs args = {};
    tq_describe_append(work, &args);
    int64_t blocks = 0;
    for (int i = 0; i < 2; i++) {
        blocks +=
            divide_up<int64_t>(args.transfers[i].heads * args.transfers[i].count, kAppendRows);
        args.ends[i] = static_cast<int>(blocks);
    }
    blocks += divide_up(args.kv_heads * args.key_dim, kAppendWarps);
    return run(device, launch, error, [&](const Queue &queue) {
        args.fault = queue.fault;
        return queue.launch(append_kernel, blocks, kAppendThreads, 0, args, true);
    });
}

tq_status sum_keys(void *device, const tq_rows *keys, int64_t heads, int64_t dim, double *sums,
                   void *stream, tq_error *error) {
    DeviceScope scope;
    TQ_TRY(scope.enter(static_cast<Device *>(device)->ordinal, error));
    const KeySumArgs args = {tq_describe_rows(*keys), sums, static_cast<int>(heads),
                             static_cast<int>(dim)};
    const Queue queue = {static_cast<Stream>(stream), nullptr, error};
    return queue.launch(sum_keys_kernel, divide_up<int64_t>(heads * dim, kSumThreads), kSumThreads,
                        0, args);
}

} // namespace tq::gpu
