/* The steps of docs/format.md, which every instruction set has to match bit for bit. */
#include "kernels.h"

/* One short of the block, so that the loop's tail runs too. */
static int ragged(const kernel_inputs *in) { return in->shape.size - 1; }

CALL(load_floats) { kernels->load_floats(in->shape.format, in->stored, ragged(in), *out->values); }

CALL(store_floats) {
    kernels->store_floats(in->shape.format, in->any_floats, ragged(in), out->values);
}

CALL(largest_magnitude) {
    **out->values = tq_float_of(kernels->largest_magnitude(in->any_floats, ragged(in)));
}

CALL(multiply) { kernels->multiply(*in->floats, *in->weights, in->shape.size, *out->values); }

CALL(prescale) {
    const int exponent = tq_prescale_exponent(tq_bits_of(tq_largest_value(TQ_F32)));
    kernels->prescale(in->any_floats, in->shape.size, exponent, *out->values);
}

static void rotate(const tq_kernels *kernels, const kernel_inputs *in, bool inverse,
                   float *values) {
    memcpy(values, in->floats, (size_t)in->shape.rows * sizeof *in->floats);
    kernels->hadamard(values, in->shape.size, in->shape.rows, in->plane.sign_masks, inverse);
}

CALL(hadamard) { rotate(kernels, in, false, (float *)out->values); }
CALL(inverse_hadamard) { rotate(kernels, in, true, (float *)out->values); }

CALL(tree_dot) { **out->values = kernels->tree_dot(*in->floats, *in->weights, in->shape.size); }

CALL(choose_codes) {
    const int bits = in->plane.bits;
    const float factor = tq_has_codebook(bits) ? 0.1f : tq_even_factor(bits, LARGEST_FLOAT);
    memcpy(out->values, in->floats, sizeof *in->floats);
    kernels->choose_codes(&in->plane, out->values[0], factor, (uint8_t *)out->values[1]);
}

CALL(look_up) { kernels->look_up(&in->plane, in->codes, *out->values); }
CALL(pack_codes) { kernels->pack_codes(&in->plane, in->codes, (uint8_t *)out->values); }
CALL(decode) { kernels->decode(&in->plane, *in->stored, *out->values); }

CALL(rescale) {
    memcpy(out->values, in->any_floats, sizeof in->any_floats);
    kernels->rescale(*out->values, in->shape.size, 0.3f, 0.7f);
}

/* The scalar table has no batch kernels, so these go through the routines that choose them. */
CALL(encode_batch) {
    const tq_row_batch batch = {in->shape.rows, TQ_BLOCK, sizeof *out->values};
    tq_encode_blocks(kernels, &(tq_block_planes){in->plane}, batch, (const float *)in->floats,
                     TQ_SCALE_UNBIASED, (uint8_t *)out->values);
}

CALL(decode_batch) {
    const tq_row_batch batch = {in->shape.rows, TQ_BLOCK, sizeof *in->stored};
    tq_decode_blocks(kernels, &(tq_block_planes){in->plane}, batch, (const uint8_t *)in->stored,
                     (float *)out->values);
}

#define CHECK(name, formats, rows)                                                                 \
    {                                                                                              \
        #name, name, formats, { rows }                                                             \
    }

const kernel_check codec_checks[] = {CHECK(load_floats, FLOAT_FORMATS, 1),
                                     CHECK(store_floats, FLOAT_FORMATS, 1),
                                     CHECK(largest_magnitude, FORMAT(F32), 1),
                                     CHECK(multiply, FORMAT(F32), 1),
                                     CHECK(prescale, FORMAT(F32), 1),
                                     CHECK(hadamard, FORMAT(TQ3), 4),
                                     CHECK(inverse_hadamard, FORMAT(TQ3), 4),
                                     CHECK(tree_dot, FORMAT(F32), 1),
                                     CHECK(choose_codes, CODE_FORMATS, 1),
                                     CHECK(look_up, CODE_FORMATS, 1),
                                     CHECK(pack_codes, CODE_FORMATS, 1),
                                     CHECK(decode, CODE_FORMATS, 1),
                                     CHECK(rescale, FORMAT(F32), 1),
                                     CHECK(encode_batch, CODE_FORMATS, TQ_BATCH_ROWS),
                                     CHECK(decode_batch, CODE_FORMATS, TQ_BATCH_ROWS),
                                     {0}};
