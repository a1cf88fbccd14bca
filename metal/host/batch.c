/* Batches of sequences: those of the paged calls, and those that caches describe. */
#include "host/operations.h"

#define MOST_SEAL_SPLITS 16 /* threadgroups that share the due pages of one request and head */

static tq_mtl_step append_step(const tq_batch *batch) {
    return (tq_mtl_step){
        TQ_MTL_KERNEL_append_batch,
        {tq_mtl_groups(batch->tokens, TQ_MTL_SIMD_GROUPS), batch->kv_heads, TQ_SIDES}};
}

static tq_mtl_step seal_step(tq_mtl_batch *args) {
    const tq_batch *batch = &args->batch;
    args->splits = tq_min(batch->tokens / TQ_PAGE + 1, MOST_SEAL_SPLITS);
    const int64_t requests = tq_seals_in(batch) ? batch->requests : 0;
    return (tq_mtl_step){TQ_MTL_KERNEL_seal_batch,
                         {requests * args->splits, batch->kv_heads,
                          tq_block_count(batch->key_dim) + tq_block_count(batch->value_dim)}};
}

static tq_mtl_step decode_step(const tq_batch *batch) {
    return (tq_mtl_step){TQ_MTL_KERNEL_decode_batch,
                         {tq_most_decoded_stretches(batch), batch->kv_heads,
                          tq_block_count(batch->key_dim) + tq_block_count(batch->value_dim)}};
}

tq_status tq_mtl_run_batch(void *device, tq_batch_operation operation, const tq_batch *batch,
                           const tq_launch *launch, tq_error *error) {
    if (operation == TQ_BATCH_ATTEND) return tq_mtl_attend_batch(device, batch, launch, error);
    TQ_TRY(tq_mtl_check_batch(device, batch, error));
    tq_mtl_batch args = {.batch = *batch};
    tq_mtl_work work = {.arguments = {&args, sizeof args}, .fault = &args.batch.fault};
    if (operation == TQ_BATCH_DECODE) {
        work.steps[0] = decode_step(batch);
    } else {
        work.steps[0] = tq_mtl_check_requests(batch);
        work.steps[1] = operation == TQ_BATCH_APPEND ? append_step(batch) : seal_step(&args);
    }
    return tq_mtl_run(device, &work, launch, error);
}
