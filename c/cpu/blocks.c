#include "cpu/blocks.h"

#include <math.h>

tq_block_planes tq_planes_of_block(int format, int dim, const tq_rotation *rotation, int index) {
    const int planes = tq_planes_per_block(format);
    tq_block_planes block = {.plane = tq_plane_of(format, dim, rotation, index * planes)};
    if (planes == 2) block.residual = tq_plane_of(format, dim, rotation, index * planes + 1);
    return block;
}

void tq_load_block(const tq_kernels *kernels, const tq_plane *plane, int format, const uint8_t *row,
                   float *values) {
    kernels->load_floats(format, row + tq_bytes_per_row(format, plane->first), plane->width,
                         values);
    for (int i = plane->width; i < plane->size; i++) values[i] = 0.0f;
}

static void multiply_dense(const tq_kernels *kernels, const tq_plane *plane, float *values,
                           bool transposed) {
    const int size = plane->size;
    float input[TQ_BLOCK];
    memcpy(input, values, (size_t)size * sizeof *values);
    for (int i = 0; i < size; i++) {
        float column[TQ_BLOCK];
        for (int j = 0; transposed && j < size; j++) column[j] = plane->matrix[j * size + i];
        values[i] = kernels->tree_dot(transposed ? column : &plane->matrix[i * size], input, size);
    }
}

void tq_rotate(const tq_kernels *kernels, const tq_plane *plane, float *values, int rows,
               bool inverse) {
    if (plane->matrix) {
        for (int r = 0; r < rows; r++)
            multiply_dense(kernels, plane, values + r * TQ_BLOCK, inverse);
    } else {
        kernels->hadamard(values, plane->size, rows, plane->sign_masks, inverse);
    }
}

static float norm_of(const tq_kernels *kernels, const float *values, int size) {
    return sqrtf(kernels->tree_dot(values, values, size));
}

/* Finds the codes of prescaled `values`, which it overwrites, and gives their scale. */
static float code_plane(const tq_kernels *kernels, const tq_plane *plane, float *values,
                        tq_scale scale, uint8_t *codes) {
    if (!tq_has_codebook(plane->bits)) {
        tq_rotate(kernels, plane, values, 1, false);
        const float largest = tq_float_of(kernels->largest_magnitude(values, plane->size));
        kernels->choose_codes(plane, values, tq_even_factor(plane->bits, largest), codes);
        return tq_even_scale(plane->bits, largest, plane->gain);
    }
    const float norm = norm_of(kernels, values, plane->size);
    const float to_unit = plane->gain / norm;
    tq_rotate(kernels, plane, values, 1, false);
    kernels->choose_codes(plane, values, to_unit, codes);
    if (scale == TQ_SCALE_NORM) return norm;

    _Alignas(64) float centroids[TQ_BLOCK];
    kernels->look_up(plane, codes, centroids);
    return norm / kernels->tree_dot(values, centroids, plane->size);
}

/* Finds the sign bits of what `codes` miss of `values`, and gives the norm of that. */
static float code_residual(const tq_kernels *kernels, const tq_block_planes *block, float *values,
                           const uint8_t *codes, float norm, uint8_t *signs) {
    const tq_plane *plane = &block->plane;
    const int size = plane->size;
    _Alignas(64) float other[TQ_BLOCK];
    kernels->look_up(plane, codes, other);
    tq_rotate(kernels, plane, other, 1, true);
    for (int i = 0; i < size; i++) values[i] -= other[i] * plane->gain * norm;
    kernels->prescale(values, size, 0, values);

    const float missed = norm_of(kernels, values, size);
    tq_rotate(kernels, &block->residual, values, 1, false);
    for (int i = 0; i < size; i++) signs[i] = values[i] < 0.0f;
    return missed;
}

/* Both planes of a prescaled block. */
static void code_two_planes(const tq_kernels *kernels, const tq_block_planes *block, float *values,
                            tq_coded_plane coded[2]) {
    _Alignas(64) float copy[TQ_BLOCK];
    memcpy(copy, values, (size_t)block->plane.size * sizeof *values);
    coded[0].scale =
        tq_round_to_bf16(code_plane(kernels, &block->plane, copy, TQ_SCALE_NORM, coded[0].codes));
    coded[1].scale = tq_round_to_bf16(
        code_residual(kernels, block, values, coded[0].codes, coded[0].scale, coded[1].codes));
}

int tq_code_block(const tq_kernels *kernels, const tq_block_planes *block, const float *input,
                  tq_scale scale, tq_coded_plane *coded) {
    const tq_plane *plane = &block->plane;
    const int planes = tq_planes_per_block(plane->format);
    const uint32_t largest = kernels->largest_magnitude(input, plane->size);
    if (largest >= TQ_INFINITY_BITS) return TQ_FAULT_INPUT;
    if (largest >= TQ_SMALLEST_NORMAL_BITS) {
        const int exponent = tq_prescale_exponent(largest);
        _Alignas(64) float values[TQ_BLOCK];
        kernels->prescale(input, plane->size, exponent, values);
        if (planes == 2) {
            code_two_planes(kernels, block, values, coded);
        } else {
            coded->scale = code_plane(kernels, plane, values, scale, coded->codes);
        }
        for (int p = 0; p < planes; p++) {
            coded[p].scale = tq_shift_exponent(coded[p].scale, exponent);
            if (!tq_is_finite(coded[p].scale)) return TQ_FAULT_INPUT_RANGE;
        }
        if (coded->scale != 0.0f) return 0;
    }
    memset(coded, 0, (size_t)planes * sizeof *coded);
    return 0;
}

static int encode_block(const tq_kernels *kernels, const tq_block_planes *block, const float *input,
                        tq_scale scale, uint8_t *row) {
    tq_coded_plane coded[TQ_MOST_PLANES];
    const int fault = tq_code_block(kernels, block, input, scale, coded);
    if (fault) return fault;
    uint32_t header = tq_bits_of(coded[0].scale);
    kernels->pack_codes(&block->plane, coded[0].codes, row);
    if (tq_planes_per_block(block->plane.format) == 2) {
        header = tq_header_of_two(coded[0].scale, coded[1].scale);
        kernels->pack_codes(&block->residual, coded[1].codes, row);
    }
    memcpy(row + block->plane.header_offset, &header, sizeof header);
    return 0;
}

static bool decode_plane(const tq_kernels *kernels, const tq_plane *plane, const uint8_t *row,
                         float *values) {
    const float scale = tq_plane_scale(plane, row);
    if (!tq_is_finite(scale)) return false;
    kernels->decode(plane, row, values);
    tq_rotate(kernels, plane, values, 1, true);
    kernels->rescale(values, plane->size, plane->gain, tq_flush(scale));
    kernels->store_floats(TQ_F32, values, plane->size, values); /* only clamps */
    return true;
}

static int decode_block(const tq_kernels *kernels, const tq_block_planes *block, const uint8_t *row,
                        float *values) {
    if (!decode_plane(kernels, &block->plane, row, values)) return TQ_FAULT_SCALE;
    if (tq_planes_per_block(block->plane.format) == 1) return 0;
    _Alignas(64) float residual[TQ_BLOCK];
    if (!decode_plane(kernels, &block->residual, row, residual)) return TQ_FAULT_SCALE;
    for (int i = 0; i < block->plane.size; i++) {
        values[i] = tq_flush(tq_saturate(values[i] + residual[i], tq_largest_value(TQ_F32)));
    }
    return 0;
}

static bool suits_batch(const tq_kernels *kernels, const tq_plane *plane, int first, int count) {
    return kernels->batch_rows && first % kernels->batch_rows == 0 &&
           first + kernels->batch_rows <= count && tq_planes_per_block(plane->format) == 1 &&
           !plane->matrix;
}

tq_block_fault tq_encode_blocks(const tq_kernels *kernels, const tq_block_planes *block,
                                tq_row_batch batch, const float *values, tq_scale scale,
                                uint8_t *rows) {
    for (int r = 0; r < batch.count;) {
        const float *from = values + r * batch.value_stride;
        uint8_t *to = rows + r * batch.row_stride;
        if (suits_batch(kernels, &block->plane, r, batch.count) &&
            kernels->encode_batch(&block->plane, from, batch.value_stride, scale, to,
                                  batch.row_stride)) {
            r += kernels->batch_rows;
            continue;
        }
        const int kind = encode_block(kernels, block, from, scale, to);
        if (kind) return (tq_block_fault){kind, r};
        r++;
    }
    return (tq_block_fault){0};
}

tq_block_fault tq_decode_blocks(const tq_kernels *kernels, const tq_block_planes *block,
                                tq_row_batch batch, const uint8_t *rows, float *values) {
    for (int r = 0; r < batch.count;) {
        const uint8_t *from = rows + r * batch.row_stride;
        float *to = values + r * batch.value_stride;
        if (suits_batch(kernels, &block->plane, r, batch.count) &&
            kernels->decode_batch(&block->plane, from, batch.row_stride, to, batch.value_stride)) {
            r += kernels->batch_rows;
            continue;
        }
        const int kind = decode_block(kernels, block, from, to);
        if (kind) return (tq_block_fault){kind, r};
        r++;
    }
    return (tq_block_fault){0};
}

void tq_prepare_query(const tq_kernels *kernels, const tq_plane *plane, const float *values,
                      tq_query_block *query) {
    const uint32_t magnitude = kernels->largest_magnitude(values, plane->size);
    if (magnitude >= TQ_INFINITY_BITS) {
        *query = (tq_query_block){.step = NAN};
        return;
    }
    const int exponent = tq_prescale_exponent(magnitude);
    _Alignas(64) float rotated[TQ_BLOCK];
    kernels->prescale(values, plane->size, exponent, rotated);
    tq_rotate(kernels, plane, rotated, 1, false);
    const float largest = tq_float_of(kernels->largest_magnitude(rotated, plane->size));
    kernels->pack_query(plane, rotated, tq_query_factor(plane->bits, largest), query);
    query->step = tq_query_step(plane->bits, plane->size, largest, plane->gain, exponent);
}

bool tq_plane_is_finite(const tq_kernels *kernels, const tq_plane *plane, const uint8_t *row) {
    if (tq_is_quantized(plane->format)) return tq_is_finite(tq_plane_scale(plane, row));
    float values[TQ_BLOCK];
    kernels->load_floats(plane->format, row + plane->offset, plane->width, values);
    return kernels->largest_magnitude(values, plane->width) < TQ_INFINITY_BITS;
}
