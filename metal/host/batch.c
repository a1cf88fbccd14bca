/* Batches of sequences: those of the paged calls, and those that caches describe. */
#include "host/operations.h"

#define MOST_SEAL_SPLITS 16 /* threadgroups that share the due pages of one request and head */

static tq_status check_sequence(tq_mtl_device *device, const tq_sequence *args, tq_error *error) {
    TQ_MTL_REQUIRE_MEMORY(keys.data);
    TQ_MTL_REQUIRE_MEMORY(values.data);
    TQ_MTL_REQUIRE_MEMORY(queries.data);
    TQ_MTL_REQUIRE_MEMORY(output.data);
    TQ_MTL_REQUIRE_MEMORY(lse);
    TQ_MTL_REQUIRE_MEMORY(sink_logits);
    return tq_mtl_check_memory(device, args->pages, "tiled.pages", error);
}

static tq_status check_pools(tq_mtl_device *device, const tq_pools *args, tq_error *error) {
    TQ_MTL_REQUIRE_MEMORY(starts);
    TQ_MTL_REQUIRE_MEMORY(lengths);
    TQ_MTL_REQUIRE_MEMORY(pages.data);
    TQ_MTL_REQUIRE_MEMORY(pages.table);
    TQ_MTL_REQUIRE_MEMORY(window.data);
    TQ_MTL_REQUIRE_MEMORY(window.table);
    return TQ_OK;
}

tq_status tq_mtl_check_batch(tq_mtl_device *device, const tq_batch *args, tq_error *error) {
    TQ_TRY(check_sequence(device, &args->first, error));
    for (int32_t i = 1; args->host_sequences && i < args->requests; i++) {
        TQ_TRY(check_sequence(device, &args->host_sequences[i], error));
    }
    TQ_MTL_REQUIRE_MEMORY(mask.data);
    TQ_MTL_REQUIRE_MEMORY(alibi_slopes);
    TQ_MTL_REQUIRE_MEMORY(mask_scales);
    TQ_MTL_REQUIRE_MEMORY(length);
    return check_pools(device, &args->pools, error);
}

static tq_mtl_step append_step(const tq_batch *batch) {
    return (tq_mtl_step){
        TQ_MTL_KERNEL_append_batch,
        {tq_mtl_groups(batch->tokens, TQ_MTL_SIMD_GROUPS), batch->kv_heads, TQ_SIDES}};
}

static tq_mtl_step seal_step(tq_mtl_batch *args) {
    const tq_batch *batch = &args->batch;
    args->splits = tq_min(batch->tokens / TQ_PAGE + 1, MOST_SEAL_SPLITS);
    const int64_t requests = tq_seals_pages(batch->pools.rule) ? batch->requests : 0;
    return (tq_mtl_step){TQ_MTL_KERNEL_seal_batch,
                         {requests * args->splits, batch->kv_heads,
                          tq_block_count(batch->key_dim) + tq_block_count(batch->value_dim)}};
}

tq_status tq_mtl_run_batch(void *device, tq_batch_operation operation, const tq_batch *batch,
                           const tq_launch *launch, tq_error *error) {
    if (operation == TQ_BATCH_ATTEND) return tq_mtl_attend_batch(device, batch, launch, error);
    TQ_TRY(tq_mtl_check_batch(device, batch, error));
    tq_mtl_batch args = {.batch = *batch};
    const tq_mtl_step step = operation == TQ_BATCH_APPEND ? append_step(batch) : seal_step(&args);
    const tq_mtl_work work = {.arguments = {&args, sizeof args},
                              .fault = &args.batch.fault,
                              .steps = {tq_mtl_check_requests(batch), step}};
    return tq_mtl_run(device, &work, launch, error);
}

int64_t tq_mtl_paged_scratch_bytes(void *device, const tq_paged_plan *plan,
                                   const tq_paged_args *args, const tq_launch *launch) {
    (void)launch;
    tq_batch batch;
    tq_describe_paged(plan, args, &batch);
    return tq_mtl_batch_scratch_bytes(device, &batch);
}

tq_status tq_mtl_paged(void *device, tq_batch_operation operation, const tq_paged_plan *plan,
                       const tq_paged_args *args, const tq_launch *launch, tq_error *error) {
    tq_batch batch;
    tq_describe_paged(plan, args, &batch);
    /* Rows that the operation does not take may hold anything. */
    if (operation != TQ_BATCH_APPEND) batch.first.keys.data = batch.first.values.data = NULL;
    if (operation != TQ_BATCH_ATTEND) batch.first.queries.data = batch.first.output.data = NULL;
    return tq_mtl_run_batch(device, operation, &batch, launch, error);
}
