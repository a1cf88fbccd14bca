#include "host/operations.h"

static tq_status check_append(tq_mtl_device *device, const tq_gpu_append *args, tq_error *error) {
    for (int i = 0; i < 2; i++) {
        const tq_gpu_transfer *transfer = &args->transfers[i];
        TQ_TRY(
            tq_mtl_check_memory(device, transfer->from.data, "the data of keys or values", error));
        TQ_TRY(tq_mtl_check_memory(device, transfer->to.data, "the output's data", error));
    }
    TQ_MTL_REQUIRE_MEMORY(queries.data);
    TQ_MTL_REQUIRE_MEMORY(query_sums);
    return TQ_OK;
}

tq_status tq_mtl_append_tokens(void *device, const tq_append_args *args, const tq_launch *launch,
                               tq_error *error) {
    tq_gpu_append append;
    tq_describe_append(args, &append);
    TQ_TRY(check_append(device, &append, error));
    tq_mtl_step step = {TQ_MTL_KERNEL_append_tokens,
                        {tq_mtl_groups(append.key_dim, TQ_MTL_THREADS), append.kv_heads, 3}};
    for (int i = 0; i < 2; i++) {
        const tq_gpu_transfer *transfer = &append.transfers[i];
        step.groups[0] = tq_max(step.groups[0], tq_mtl_groups(transfer->count, TQ_MTL_SIMD_GROUPS));
        step.groups[1] = tq_max(step.groups[1], transfer->heads);
    }
    const tq_mtl_work work = {
        .arguments = {&append, sizeof append}, .fault = &append.fault, .steps = {step}};
    return tq_mtl_run(device, &work, launch, error);
}

static tq_status run_tiling(tq_mtl_device *device, tq_mtl_kernel kernel, tq_gpu_tiling *args,
                            const tq_page *pages, int64_t kv_heads, const tq_launch *launch,
                            tq_error *error) {
    TQ_MTL_REQUIRE_MEMORY(keys.data);
    TQ_MTL_REQUIRE_MEMORY(values.data);
    for (int64_t head = 0; head < kv_heads; head++) {
        TQ_TRY(tq_mtl_check_memory(device, pages[head].data, "a page's data", error));
        TQ_TRY(tq_mtl_check_memory(device, pages[head].balance, "a page's balance", error));
    }
    const int blocks = tq_block_count(args->key_dim) + tq_block_count(args->value_dim);
    const tq_mtl_work work = {.arguments = {args, sizeof *args},
                              .table = {pages, (size_t)kv_heads * sizeof *pages},
                              .fault = &args->fault,
                              .steps = {{kernel, {1, kv_heads, blocks}}}};
    return tq_mtl_run(device, &work, launch, error);
}

tq_status tq_mtl_seal_tiled(void *device, const tq_seal_tiled_args *args, int means,
                            const tq_launch *launch, tq_error *error) {
    tq_gpu_tiling tiling;
    tq_describe_seal_tiled(args, means, &tiling);
    return run_tiling(device, TQ_MTL_KERNEL_seal_tiled, &tiling, args->pages, args->kv_heads,
                      launch, error);
}

tq_status tq_mtl_decode_tiled(void *device, const tq_decode_tiled_args *args,
                              const tq_launch *launch, tq_error *error) {
    tq_gpu_tiling tiling;
    tq_describe_decode_tiled(args, &tiling);
    return run_tiling(device, TQ_MTL_KERNEL_decode_tiled, &tiling, args->pages, args->kv_heads,
                      launch, error);
}
