/* Writing a row page: choosing its keys' format, and storing its rows. */
#include "cpu/blocks.h"
#include "cpu/conditioning.h"
#include "cpu/sides.h"

static void load_batch(const tq_kernels *kernels, tq_side_rows from, const tq_plane *plane,
                       const tq_conditioning *conditioning, int first, tq_block_row *values) {
    for (int r = 0; r < TQ_BATCH_ROWS; r++) {
        const uint8_t *row = tq_row_at(from.rows, from.head, first + r);
        tq_load_block(kernels, plane, (int)from.rows->format, row, values[r]);
        if (conditioning)
            tq_apply_conditioning(conditioning, plane->first, plane->width, values[r]);
    }
}

static tq_fault store_rows(const tq_kernels *kernels, tq_side_rows from,
                           const tq_rotation *rotation, const tq_conditioning *conditioning,
                           int format, uint8_t *to) {
    const tq_row_batch batch = {TQ_BATCH_ROWS, TQ_BLOCK, tq_bytes_per_row(format, from.dim)};
    for (int index = 0; index < tq_block_count(from.dim); index++) {
        const tq_block_planes block = tq_planes_of_block(format, from.dim, rotation, index);
        for (int first = 0; first < TQ_PAGE; first += TQ_BATCH_ROWS) {
            _Alignas(64) tq_block_row values[TQ_BATCH_ROWS];
            load_batch(kernels, from, &block.plane, conditioning, first, values);
            uint8_t *rows = to + first * batch.row_stride;
            if (tq_is_quantized(format)) {
                const tq_block_fault fault = tq_encode_blocks(
                    kernels, &block, batch, (float *)values, TQ_SCALE_UNBIASED, rows);
                if (fault.kind)
                    return tq_make_fault(tq_too_big_fault(from.side), from.head, first + fault.row);
                continue;
            }
            for (int r = 0; r < TQ_BATCH_ROWS; r++) {
                kernels->store_floats(format, values[r], block.plane.width,
                                      rows + r * batch.row_stride + block.plane.offset);
            }
        }
    }
    return 0;
}

static void guard(const tq_seal_args *args, float spread, tq_page *page) {
    const int format = tq_guard(TQ_ROW_LADDER, (int)args->key_format, (int)args->keys.format,
                                spread, args->max_logit_error);
    page->logit_error = tq_predicted_error(format, spread);
    page->key_format = (uint8_t)format;
    page->conditioned = tq_is_quantized(format);
}

static void store_conditioning(const tq_conditioning *conditioning, int dim, uint8_t *to) {
    const size_t bytes = (size_t)tq_page_means_bytes(dim);
    memset(to, 0, (size_t)tq_page_conditioning_bytes(dim));
    memcpy(to, conditioning->means, bytes);
    memcpy(to + bytes, conditioning->balances, bytes);
}

static tq_fault seal_head(const tq_kernels *kernels, const tq_seal_args *args, int64_t head,
                          uint8_t *slot) {
    const tq_side_rows keys = {&args->keys, head, TQ_PAGE, (int)args->key_dim, TQ_KEYS};
    const tq_side_rows values = {&args->values, head, TQ_PAGE, (int)args->value_dim, TQ_VALUES};
    tq_page page = {.data = slot,
                    .key_format = (uint8_t)args->key_format,
                    .value_format = (uint8_t)args->value_format};
    tq_fault fault = tq_check_side(kernels, keys, page.key_format);
    if (!fault) fault = tq_check_side(kernels, values, page.value_format);
    if (fault) return fault;

    tq_conditioning conditioning;
    if (args->condition_keys && tq_is_quantized(page.key_format)) {
        tq_condition_keys(kernels, args, head, &conditioning);
        guard(args, conditioning.spread, &page);
    }
    if (page.conditioned) {
        const int at =
            tq_page_means_offset(page.key_format, keys.dim, page.value_format, values.dim);
        store_conditioning(&conditioning, keys.dim, slot + at);
    }
    args->pages[head] = page;
    fault = store_rows(kernels, keys, args->rotation, page.conditioned ? &conditioning : NULL,
                       page.key_format, slot + tq_page_keys_offset(page.value_format, values.dim));
    return fault ? fault
                 : store_rows(kernels, values, args->rotation, NULL, page.value_format, slot);
}

tq_fault tq_cpu_seal(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_seal_job *job = args;
    const tq_range heads = tq_share_of(share, job->args->kv_heads);
    for (int64_t head = heads.begin; head < heads.end; head++) {
        uint8_t *slot = (uint8_t *)job->args->output + head * job->slot_bytes;
        const tq_fault fault = seal_head(kernels, job->args, head, slot);
        if (fault) return fault;
    }
    return 0;
}
