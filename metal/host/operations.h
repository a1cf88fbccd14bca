/* The operations of the back-end table. Each checks its pointers, and sizes its grid. */
#ifndef TQ_METAL_OPERATIONS_H
#define TQ_METAL_OPERATIONS_H

#include "gpu/describe.h"
#include "host/device.h"

tq_status tq_mtl_quantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                          tq_error *error);
tq_status tq_mtl_dequantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                            tq_error *error);
tq_status tq_mtl_dot_rows(void *device, const tq_dot_args *args, const tq_launch *launch,
                          tq_error *error);
int64_t tq_mtl_scratch_bytes(void *device, const tq_attention_args *args, const tq_launch *launch);
tq_status tq_mtl_attend(void *device, const tq_attention_args *args, const tq_launch *launch,
                        tq_error *error);
tq_status tq_mtl_merge_parts(void *device, const tq_merge_args *args, const tq_launch *launch,
                             tq_error *error);
tq_status tq_mtl_append_tokens(void *device, const tq_append_args *args, const tq_launch *launch,
                               tq_error *error);
tq_status tq_mtl_seal_tiled(void *device, const tq_seal_tiled_args *args, int means,
                            const tq_launch *launch, tq_error *error);
tq_status tq_mtl_decode_tiled(void *device, const tq_decode_tiled_args *args,
                              const tq_launch *launch, tq_error *error);
int64_t tq_mtl_batch_scratch_bytes(void *device, const tq_batch *batch, const tq_launch *launch);
tq_status tq_mtl_run_batch(void *device, tq_batch_operation operation, const tq_batch *batch,
                           const tq_launch *launch, tq_error *error);

/* ---- What they share ---- */

tq_status tq_mtl_check_batch(tq_mtl_device *device, const tq_batch *args, tq_error *error);
tq_status tq_mtl_attend_batch(tq_mtl_device *device, const tq_batch *batch, const tq_launch *launch,
                              tq_error *error);

/* Only an engine's requests can be bad, so the grid is empty for others. */
static inline tq_mtl_step tq_mtl_check_requests(const tq_batch *batch) {
    const int64_t requests = tq_is_in_pools(batch) ? batch->requests : 0;
    return (tq_mtl_step){TQ_MTL_KERNEL_check_requests,
                         {tq_mtl_groups(requests, TQ_MTL_THREADS), 1, 1}};
}

/* Returns from a function with `device`, `args` and `error` unless args->field is in reach. */
#define TQ_MTL_REQUIRE_MEMORY(field) TQ_TRY(tq_mtl_check_memory(device, args->field, #field, error))

/* The threadgroups that take one block of each row. */
static inline int64_t tq_mtl_row_groups(int64_t count, int32_t dim) {
    return tq_mtl_groups(count, TQ_MTL_THREADS / tq_mtl_team_width(dim));
}

#endif
