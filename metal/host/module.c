/* The module's entry, and the life of a device. */
#include "host/operations.h"

static void close_device(void *opened) {
    tq_mtl_device *device = opened;
    tq_mtl_drain(device);
    tq_mtl_heap_destroy(&device->heap);
    for (int i = 0; i < TQ_MTL_KERNEL_COUNT; i++) tq_mtl_release(device->pipelines[i]);
    tq_mtl_release(device->gpu.queue);
    tq_mtl_release(device->gpu.device);
    pthread_mutex_destroy(&device->lock);
    device->allocator.release(device->allocator.user, device, sizeof *device);
}

static tq_status open_device(const tq_context_options *options,
                             tq_status (*report_fault)(tq_fault fault, tq_error *error),
                             void **opened, tq_error *error) {
    void *memory = NULL;
    TQ_TRY(tq_allocate_from(&options->allocator, sizeof(tq_mtl_device), &memory, error));
    tq_mtl_device *device = memory;
    *device = (tq_mtl_device){.allocator = options->allocator,
                              .report_fault = report_fault,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&device->pending);
    tq_mtl_heap_init(&device->heap, &device->gpu, device->allocator);

    tq_status status = tq_mtl_open_gpu(options->device, &device->gpu, error);
    if (status == TQ_OK) status = tq_mtl_create_pipelines(device, error);
    if (status == TQ_OK) {
        *opened = device;
    } else {
        close_device(device);
    }
    return status;
}

static const char *device_name(void *device) { return ((tq_mtl_device *)device)->gpu.name; }

/* NOLINTNEXTLINE(misc-use-internal-linkage): the library looks it up by name */
__attribute__((visibility("default"))) const tq_backend *tq_module_backend(void) {
    static const tq_backend backend = {.version = TQ_BACKEND_VERSION,
                                       .is_gpu = true,
                                       .formats = TQ_GPU_FORMATS,
                                       .rotations = TQ_GPU_ROTATIONS,
                                       .open = open_device,
                                       .close = close_device,
                                       .device_name = device_name,
                                       .allocate = tq_mtl_allocate,
                                       .release = tq_mtl_free,
                                       .copy = tq_mtl_copy_memory,
                                       .synchronize = tq_mtl_synchronize,
                                       .quantize = tq_mtl_quantize,
                                       .dequantize = tq_mtl_dequantize,
                                       .dot = tq_mtl_dot_rows,
                                       .attention_scratch_bytes = tq_mtl_scratch_bytes,
                                       .attend = tq_mtl_attend,
                                       .merge = tq_mtl_merge_parts,
                                       .append = tq_mtl_append_tokens,
                                       .seal_tiled = tq_mtl_seal_tiled,
                                       .decode_tiled = tq_mtl_decode_tiled,
                                       .import_buffer = tq_mtl_import,
                                       .batch_scratch_bytes = tq_mtl_batch_scratch_bytes,
                                       .batch = tq_mtl_run_batch};
    return &backend;
}
