/* Whether the memory that a batch names is the device's. */
#include "host/operations.h"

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
    TQ_MTL_REQUIRE_MEMORY(resumed);
    TQ_MTL_REQUIRE_MEMORY(faults);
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
