// Launches that write and decode pages.
#include "gpu/describe.h"
#include "host/operations.h"
#include "kernels/batch.h"
#include "kernels/tiled_pages.h"

namespace tq::gpu {
namespace {

tq_status run_tiling(void (*kernel)(TilingArgs), void *device, TilingArgs &args,
                     const tq_page *pages, int64_t heads, const tq_launch *launch,
                     tq_error *error) {
    return run(device, launch, error, [&](const Queue &queue) {
        args.fault = queue.fault;
        for (; args.first_head < heads; args.first_head += kLaunchHeads) {
            const int64_t count = tq_min<int64_t>(heads - args.first_head, kLaunchHeads);
            memcpy(args.pages, pages + args.first_head, count * sizeof *pages);
            TQ_TRY(queue.launch(kernel, count * parts_of_page(args.key_dim, args.value_dim),
                                kTilingThreads, sizeof(TilingMemory), args));
        }
        return TQ_OK;
    });
}

tq_status check_rows(const tq_batch &batch, tq_error *error) {
    if (int64_t{batch.tokens} * batch.kv_heads <= TQ_MOST_BATCH_ROWS) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_UNSUPPORTED,
                   "the call has too many tokens for one GPU launch; split it");
}

} // namespace

tq_status seal_tiled(void *device, const tq_seal_tiled_args *call, int means,
                     const tq_launch *launch, tq_error *error) {
    TilingArgs args = {};
    tq_describe_seal_tiled(call, means, &args);
    return run_tiling(seal_tiled_kernel, device, args, call->pages, call->kv_heads, launch, error);
}

tq_status decode_tiled(void *device, const tq_decode_tiled_args *call, const tq_launch *launch,
                       tq_error *error) {
    TilingArgs args = {};
    tq_describe_decode_tiled(call, &args);
    return run_tiling(decode_tiled_kernel, device, args, call->pages, call->kv_heads, launch,
                      error);
}

tq_status append_batch(void *device, tq_batch batch, const tq_launch *launch, tq_error *error) {
    TQ_TRY(check_rows(batch, error));
    return run(device, launch, error, [&](const Queue &queue) {
        batch.fault = queue.fault;
        return queue.launch(append_batch_kernel,
                            divide_up(batch.tokens * batch.kv_heads, kStoreRows), kStoreThreads, 0,
                            batch, true);
    });
}

tq_status seal_batch(void *device, tq_batch batch, const tq_launch *launch, tq_error *error) {
    TQ_TRY(check_rows(batch, error));
    const int64_t pages = tq_is_in_pools(&batch) || batch.sequences
                              ? batch.tokens / TQ_PAGE + batch.requests
                              : batch.first.due.end - batch.first.due.begin;
    const int64_t parts = pages * batch.kv_heads * parts_of_page(batch.key_dim, batch.value_dim);
    return run(device, launch, error, [&](const Queue &queue) {
        batch.fault = queue.fault;
        return queue.launch(seal_batch_kernel, tq_min<int64_t>(parts, multiprocessors(device)),
                            kTilingThreads, sizeof(TilingMemory), batch, true);
    });
}

tq_status decode_batch(void *device, tq_batch batch, const tq_launch *launch, tq_error *error) {
    const int64_t parts = int64_t{tq_most_decoded_stretches(&batch)} * batch.kv_heads *
                          parts_of_page(batch.key_dim, batch.value_dim);
    return run(device, launch, error, [&](const Queue &queue) {
        batch.fault = queue.fault;
        return queue.launch(decode_batch_kernel, parts, kTilingThreads, sizeof(TilingMemory), batch,
                            true);
    });
}

} // namespace tq::gpu
