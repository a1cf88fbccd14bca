/* Turning rows of tiled pages back into floats: each becomes a block again, and is decoded as one.
 */
#include "cpu/blocks.h"
#include "cpu/sides.h"
#include "cpu/tile_codes.h"

#define BLOCK_CAPACITY (TQ_SCALE_BYTES + TQ_BLOCK)

typedef struct side_job {
    const tq_kernels *kernels;
    const tq_decode_tiled_args *args;
    int64_t head;
    int side;
    int dim;
    int format;
    const uint16_t *balance;
    const uint8_t *from;
    const tq_mutable_rows *to;
} side_job;

static tq_fault bad_row(const side_job *job, int row) {
    return tq_make_fault(tq_not_finite_fault(job->side), job->head, row);
}

static void store_row(const side_job *job, const tq_plane *plane, int row, const float *values) {
    const int format = (int)job->to->format;
    job->kernels->store_floats(format, values, plane->width,
                               tq_mutable_row_at(job->to, job->head, row) +
                                   tq_bytes_per_row(format, plane->first));
}

static bool are_finite(const side_job *job, const float *values, int count) {
    return job->kernels->largest_magnitude(values, count) < TQ_INFINITY_BITS;
}

static tq_fault copy_block(const side_job *job, int index) {
    const tq_plane plane = tq_plane_of(job->format, job->dim, NULL, index);
    const int stride = tq_bytes_per_row(job->format, job->dim);
    for (int row = 0; row < job->args->count; row++) {
        _Alignas(64) tq_block_row values;
        tq_load_block(job->kernels, &plane, job->format,
                      job->from + (job->args->first + row) * stride, values);
        if (!are_finite(job, values, plane.width)) return bad_row(job, row);
        store_row(job, &plane, row, values);
    }
    return 0;
}

static tq_block_fault decode_rows(const side_job *job, const tq_block_planes *block,
                                  const uint8_t *scales, tq_code_matrix codes, int token, int count,
                                  tq_block_row *values) {
    uint8_t blocks[TQ_BATCH_ROWS][BLOCK_CAPACITY];
    for (int r = 0; r < count; r++, token++) {
        job->kernels->load_floats(TQ_BF16, scales + token * sizeof(uint16_t), 1, values[r]);
        memcpy(blocks[r], values[r], TQ_SCALE_BYTES);
        job->kernels->pack_codes(&block->plane, codes[token], blocks[r]);
    }
    return tq_decode_blocks(job->kernels, block, (tq_row_batch){count, TQ_BLOCK, BLOCK_CAPACITY},
                            blocks[0], (float *)values);
}

static tq_fault decode_block(const side_job *job, int index) {
    const tq_block_planes block = {
        tq_lone_plane_of(job->format, job->dim, job->args->rotation, index)};
    const tq_plane *plane = &block.plane;
    const tq_tiled_part part = tq_tiled_part_of(plane->bits, job->dim, index);
    _Alignas(64) tq_block_row means;
    _Alignas(64) tq_block_row balance;
    job->kernels->load_floats(TQ_BF16, job->from + part.means, plane->width, means);
    for (int c = 0; c < plane->width; c++) {
        balance[c] = job->balance ? tq_from_bf16(job->balance[plane->first + c]) : 1.0f;
    }
    if (!are_finite(job, means, plane->width) || !are_finite(job, balance, plane->width)) {
        return bad_row(job, 0);
    }

    tq_code_matrix codes;
    tq_read_tiles(plane, job->side, job->from + part.codes, codes);
    for (int first = 0; first < job->args->count; first += TQ_BATCH_ROWS) {
        const int count = (int)tq_min(TQ_BATCH_ROWS, job->args->count - first);
        _Alignas(64) tq_block_row values[TQ_BATCH_ROWS];
        const tq_block_fault fault = decode_rows(job, &block, job->from + part.scales, codes,
                                                 (int)job->args->first + first, count, values);
        if (fault.kind) return bad_row(job, first + fault.row);
        for (int r = 0; r < count; r++) {
            for (int c = 0; c < plane->width; c++) {
                values[r][c] = tq_restore_key(values[r][c], means[c], balance[c]);
            }
            store_row(job, plane, first + r, values[r]);
        }
    }
    return 0;
}

tq_fault tq_cpu_decode_tiled(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_decode_tiled_args *call = args;
    const tq_range items = tq_share_of(share, TQ_SIDES * call->kv_heads);
    for (int64_t item = items.begin; item < items.end; item++) {
        const tq_tiled_page *page = &call->pages[item / TQ_SIDES];
        const bool is_keys = item % TQ_SIDES == TQ_KEYS;
        const int keys_at = tq_tiled_side_bytes(page->value_format, (int)call->value_dim);
        const side_job job = {.kernels = kernels,
                              .args = call,
                              .head = item / TQ_SIDES,
                              .side = (int)(item % TQ_SIDES),
                              .dim = (int)(is_keys ? call->key_dim : call->value_dim),
                              .format = is_keys ? page->key_format : page->value_format,
                              .balance = is_keys ? page->balance : NULL,
                              .from = (const uint8_t *)page->data + (is_keys ? keys_at : 0),
                              .to = is_keys ? &call->keys : &call->values};
        for (int block = 0; job.to->data && block < tq_block_count(job.dim); block++) {
            const tq_fault fault =
                (tq_is_quantized(job.format) ? decode_block : copy_block)(&job, block);
            if (fault) return fault;
        }
    }
    return 0;
}
