/* Writing rows into tiled pages. A row is centred, balanced and quantized as a block would be, and
 * its codes then go into the tiles. */
#include "cpu/blocks.h"
#include "cpu/sides.h"
#include "cpu/tile_codes.h"

#define BLOCK_CAPACITY (TQ_SCALE_BYTES + TQ_BLOCK)

typedef struct side_job {
    const tq_kernels *kernels;
    tq_side_rows from;
    int first; /* the page's row that the first of `from` becomes */
    bool keeps_means;
    int format;
    const uint16_t *balance;
    const tq_rotation *rotation;
    uint8_t *to;
} side_job;

static void load_row(const side_job *job, const tq_plane *plane, int row, float *values) {
    tq_load_block(job->kernels, plane, (int)job->from.rows->format,
                  tq_row_at(job->from.rows, job->from.head, row), values);
}

static void store_exact(const side_job *job) {
    const int stride = tq_bytes_per_row(job->format, job->from.dim);
    for (int block = 0; block < tq_block_count(job->from.dim); block++) {
        const tq_plane plane = tq_plane_of(job->format, job->from.dim, NULL, block);
        for (int row = 0; row < job->from.count; row++) {
            _Alignas(64) tq_block_row values;
            load_row(job, &plane, row, values);
            job->kernels->store_floats(job->format, values, plane.width,
                                       job->to + (job->first + row) * stride + plane.offset);
        }
    }
}

static float length_of(const side_job *job, const tq_plane *plane, int row) {
    _Alignas(64) tq_block_row values;
    _Alignas(64) tq_block_row ones;
    load_row(job, plane, row, values);
    for (int c = 0; c < plane->size; c++) {
        values[c] = tq_float_of(tq_magnitude(tq_flush(values[c])));
        ones[c] = 1.0f;
    }
    return job->kernels->tree_dot(values, ones, plane->size);
}

/* Gives their total. Keys all count alike. */
static float find_shares(const side_job *job, const tq_plane *plane, float shares[TQ_PAGE]) {
    float shortest = INFINITY;
    for (int t = 0; t < TQ_PAGE; t++) {
        shares[t] = job->from.side == TQ_VALUES ? length_of(job, plane, t) : 0.0f;
        if (shares[t] < shortest) shortest = shares[t];
    }
    float total = 0.0f;
    for (int t = 0; t < TQ_PAGE; t++) total += shares[t] = tq_share_of_mean(shares[t], shortest);
    return total;
}

static void store_means(const side_job *job, const tq_plane *plane, uint8_t *to) {
    const int size = plane->size;
    float shares[TQ_PAGE];
    const float total = find_shares(job, plane, shares);
    _Alignas(64) tq_block_row sums[TQ_PAGE / 2];
    for (int t = 0; t < TQ_PAGE / 2; t++) {
        _Alignas(64) tq_block_row later;
        load_row(job, plane, t, sums[t]);
        load_row(job, plane, t + TQ_PAGE / 2, later);
        for (int c = 0; c < size; c++) {
            sums[t][c] = tq_flush(tq_term_of_mean(sums[t][c], shares[t]) +
                                  tq_term_of_mean(later[c], shares[t + TQ_PAGE / 2]));
        }
    }
    for (int half = TQ_PAGE / 4; half > 0; half /= 2) {
        for (int t = 0; t < half; t++) {
            for (int c = 0; c < size; c++) sums[t][c] = tq_flush(sums[t][c] + sums[t + half][c]);
        }
    }
    for (int c = 0; c < size; c++) sums[0][c] = tq_flush(sums[0][c] / total);
    job->kernels->store_floats(TQ_BF16, sums[0], size, to);
}

typedef struct conditioning {
    _Alignas(64) tq_block_row means;
    tq_block_row balance;
} conditioning;

static void load_conditioned(const side_job *job, const tq_plane *plane, const conditioning *how,
                             int row, float *values) {
    load_row(job, plane, row, values);
    for (int c = 0; c < plane->width; c++) {
        values[c] = job->balance ? tq_condition_key(values[c], how->means[c], how->balance[c])
                                 : tq_centre(values[c], how->means[c]);
    }
}

/* Leaves the codes of up to TQ_BATCH_ROWS rows in `codes`, and their scales in the page. */
static tq_fault code_rows(const side_job *job, const tq_block_planes *block,
                          const conditioning *how, int first, uint8_t *scales,
                          tq_code_matrix codes) {
    const tq_row_batch batch = {(int)tq_min(TQ_BATCH_ROWS, job->from.count - first), TQ_BLOCK,
                                BLOCK_CAPACITY};
    _Alignas(64) tq_block_row values[TQ_BATCH_ROWS];
    uint8_t blocks[TQ_BATCH_ROWS][BLOCK_CAPACITY];
    for (int r = 0; r < batch.count; r++)
        load_conditioned(job, &block->plane, how, first + r, values[r]);
    const tq_block_fault fault =
        tq_encode_blocks(job->kernels, block, batch, (float *)values, TQ_SCALE_UNBIASED, blocks[0]);
    const int too_big = tq_too_big_fault(job->from.side);
    for (int r = 0; r < batch.count; r++) {
        const bool failed = fault.kind && r == fault.row;
        const float scale = failed ? INFINITY : tq_plane_scale(&block->plane, blocks[r]);
        if (tq_magnitude(scale) >= tq_overflow_magnitude(TQ_BF16)) {
            return tq_make_fault(too_big, job->from.head, first + r);
        }
        const int token = job->first + first + r;
        const uint16_t rounded = tq_to_bf16(scale);
        memcpy(scales + token * sizeof rounded, &rounded, sizeof rounded);
        tq_unpack_row_codes(&block->plane, blocks[r] + TQ_SCALE_BYTES, codes[token]);
    }
    return 0;
}

static tq_fault store_block(const side_job *job, int index) {
    const tq_block_planes block = {
        tq_lone_plane_of(job->format, job->from.dim, job->rotation, index)};
    const tq_plane *plane = &block.plane;
    const tq_tiled_part part = tq_tiled_part_of(plane->bits, job->from.dim, index);
    if (!job->keeps_means) store_means(job, plane, job->to + part.means);
    conditioning how;
    job->kernels->load_floats(TQ_BF16, job->to + part.means, plane->size, how.means);
    if (job->balance) {
        job->kernels->load_floats(TQ_BF16, job->balance + plane->first, plane->width, how.balance);
    }

    tq_code_matrix codes;
    if (job->from.count < TQ_PAGE)
        tq_read_tiles(plane, job->from.side, job->to + part.codes, codes);
    for (int first = 0; first < job->from.count; first += TQ_BATCH_ROWS) {
        const tq_fault fault = code_rows(job, &block, &how, first, job->to + part.scales, codes);
        if (fault) return fault;
    }
    tq_write_tiles(plane, job->from.side, codes, job->to + part.codes);
    return 0;
}

static tq_fault store_side(const side_job *job) {
    tq_fault fault = tq_check_side(job->kernels, job->from, job->format);
    if (!fault && !tq_is_quantized(job->format)) {
        store_exact(job);
        return 0;
    }
    for (int block = 0; !fault && block < tq_block_count(job->from.dim); block++) {
        fault = store_block(job, block);
    }
    return fault;
}

/* An item of work is one side of one head, so that a single head keeps two threads busy. */
tq_fault tq_cpu_seal_tiled(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_seal_tiled_job *whole = args;
    const tq_seal_tiled_args *call = whole->args;
    const tq_range items = tq_share_of(share, TQ_SIDES * call->kv_heads);
    for (int64_t item = items.begin; item < items.end; item++) {
        const tq_tiled_page *page = &call->pages[item / TQ_SIDES];
        const bool is_keys = item % TQ_SIDES == TQ_KEYS;
        const int keys_at = tq_tiled_side_bytes(page->value_format, (int)call->value_dim);
        const side_job job = {
            .kernels = kernels,
            .from = {is_keys ? &call->keys : &call->values, item / TQ_SIDES, (int)call->count,
                     (int)(is_keys ? call->key_dim : call->value_dim), (int)(item % TQ_SIDES)},
            .first = (int)call->first,
            .keeps_means = whole->keeps_means,
            .format = is_keys ? page->key_format : page->value_format,
            .balance = is_keys ? page->balance : NULL,
            .rotation = call->rotation,
            .to = (uint8_t *)page->data + (is_keys ? keys_at : 0)};
        const tq_fault fault = job.from.rows->data ? store_side(&job) : 0;
        if (fault) return fault;
    }
    return 0;
}
