/* Quantizing and dequantizing rows. */
#include "cpu/blocks.h"
#include "cpu/operations.h"

typedef tq_block_fault convert_blocks(const tq_kernels *kernels, const tq_codec_args *args,
                                      const tq_block_planes *block, int64_t first, int count);

/* Whether a kernel can take the floats of a block where they lie. */
static bool are_plain(const tq_plane *plane, tq_format format, const uint8_t *first,
                      int64_t stride) {
    return format == TQ_FORMAT_F32 && plane->width == plane->size &&
           ((uintptr_t)first | (uintptr_t)stride) % sizeof(float) == 0;
}

static tq_block_fault quantize_blocks(const tq_kernels *kernels, const tq_codec_args *args,
                                      const tq_block_planes *block, int64_t first, int count) {
    const tq_rows *input = &args->input;
    const uint8_t *from = tq_row_at(input, 0, first);
    tq_row_batch batch = {.count = count, .row_stride = args->output.row_stride};
    _Alignas(64) tq_block_row widened[TQ_BATCH_ROWS];
    const float *values = (const float *)widened;
    batch.value_stride = TQ_BLOCK;
    if (are_plain(&block->plane, input->format, from, input->row_stride)) {
        values = (const float *)from + block->plane.first;
        batch.value_stride = input->row_stride / (int64_t)sizeof(float);
    } else {
        for (int r = 0; r < count; r++) {
            tq_load_block(kernels, &block->plane, (int)input->format, from + r * input->row_stride,
                          widened[r]);
        }
    }
    return tq_encode_blocks(kernels, block, batch, values, args->scale,
                            tq_mutable_row_at(&args->output, 0, first));
}

static tq_block_fault dequantize_blocks(const tq_kernels *kernels, const tq_codec_args *args,
                                        const tq_block_planes *block, int64_t first, int count) {
    const tq_mutable_rows *output = &args->output;
    const tq_plane *plane = &block->plane;
    const uint8_t *from = tq_row_at(&args->input, 0, first);
    uint8_t *to =
        tq_mutable_row_at(output, 0, first) + tq_bytes_per_row((int)output->format, plane->first);
    tq_row_batch batch = {
        .count = count, .value_stride = TQ_BLOCK, .row_stride = args->input.row_stride};
    if (are_plain(plane, output->format, to, output->row_stride)) {
        batch.value_stride = output->row_stride / (int64_t)sizeof(float);
        return tq_decode_blocks(kernels, block, batch, from, (float *)to);
    }
    _Alignas(64) tq_block_row values[TQ_BATCH_ROWS];
    const tq_block_fault fault = tq_decode_blocks(kernels, block, batch, from, (float *)values);
    for (int r = 0; !fault.kind && r < count; r++) {
        kernels->store_floats((int)output->format, values[r], plane->width,
                              to + r * output->row_stride);
    }
    return fault;
}

static tq_fault convert_rows(const tq_kernels *kernels, const tq_codec_args *args, tq_share share,
                             tq_format format, convert_blocks *convert) {
    const int dim = (int)args->dim;
    tq_range rows = tq_share_of(share, args->count);
    tq_fault fault = 0;
    for (int64_t first = rows.begin; first < rows.end; first += TQ_BATCH_ROWS) {
        for (int index = 0; index < tq_block_count(dim); index++) {
            const tq_block_planes block =
                tq_planes_of_block((int)format, dim, args->rotation, index);
            const int count = (int)tq_min(TQ_BATCH_ROWS, rows.end - first);
            const tq_block_fault found = convert(kernels, args, &block, first, count);
            if (!found.kind) continue;
            rows.end = first + found.row; /* an earlier row may still fail in a later block */
            fault = tq_make_fault(found.kind, TQ_FAULT_NO_HEAD, rows.end);
        }
    }
    return fault;
}

tq_fault tq_cpu_quantize(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_codec_args *call = args;
    return convert_rows(kernels, call, share, call->output.format, quantize_blocks);
}

tq_fault tq_cpu_dequantize(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_codec_args *call = args;
    return convert_rows(kernels, call, share, call->input.format, dequantize_blocks);
}
