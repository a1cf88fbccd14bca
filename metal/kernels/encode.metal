/* Quantizing and dequantizing one block, step for step as docs/format.md has it. */
#include "kernels/planes.metal"
#include "kernels/team.metal"

/* A block before it is stored. */
struct Encoded {
    float scale;
    float residual_scale;
    uint codes; /* this thread's four, the first in the lowest bits */
    uint signs;
};

/* Counts the boundaries below each value by bisection. */
inline uint nearest_codes(threadgroup const Codebooks &books, float4 unit, int bits, float factor) {
    threadgroup const float *book = books.entries + (1 << bits);
    uint codes = 0;
    for (int i = 0; i < TQ_MTL_QUARTET; i++) {
        uint code = 0;
        for (uint stride = 1u << (bits - 1); stride > 0; stride /= 2) {
            const uint above = code + stride;
            if ((book[above - 1] * factor + book[above] * factor) * 0.5f < unit[i]) code = above;
        }
        codes |= code << (i * bits);
    }
    return codes;
}

inline Encoded encode_evenly(float4 rotated, int exponent, int bits, Place place) {
    const float peak = team_peak(rotated, place);
    const float4 products = rotated * tq_even_factor(bits, peak);
    uint codes = 0;
    for (int i = 0; i < TQ_MTL_QUARTET; i++) codes |= tq_even_code(bits, products[i]) << (i * bits);
    const float scale = tq_even_scale(bits, peak, tq_hadamard_gain(place.size));
    return Encoded{tq_shift_exponent(scale, exponent), 0.0f, codes, 0};
}

inline Encoded encode_residual(float4 prescaled, float4 centroids, float norm, int exponent,
                               constant tq_kernel_rotation &rotation, Place place) {
    const float stored = tq_round_to_bf16(norm);
    const float4 unit =
        rotate_back(centroids, rotation.planes[0], place) * tq_hadamard_gain(place.size);
    const float4 residual = prescale(prescaled - unit * stored, 0);
    const float residual_norm = tq_round_to_bf16(precise::sqrt(tree(residual * residual, place)));
    const float4 rotated = rotate_forward(residual, rotation.planes[1], place);
    uint signs = 0;
    for (int i = 0; i < TQ_MTL_QUARTET; i++) signs |= uint(rotated[i] < 0.0f) << i;
    return Encoded{tq_shift_exponent(stored, exponent), tq_shift_exponent(residual_norm, exponent),
                   0, signs};
}

inline Encoded encode(threadgroup const Codebooks &books, float4 quartet, int exponent, int format,
                      bool unbiased, constant tq_kernel_rotation &rotation, Place place) {
    const float4 prescaled = prescale(quartet, exponent);
    const float4 rotated = rotate_forward(prescaled, rotation.planes[0], place);
    const int bits = tq_plane_bits(format, 0);
    if (!tq_has_codebook(bits)) return encode_evenly(rotated, exponent, bits, place);

    const float factor = tq_codebook_factor(bits, place.size);
    const float norm = precise::sqrt(tree(prescaled * prescaled, place));
    const float4 unit = rotated * precise::divide(tq_hadamard_gain(place.size), norm);
    const uint codes = nearest_codes(books, unit, bits, factor);
    const float4 centroids = look_up(books, codes, bits) * factor;
    if (tq_planes_per_block(format) == 2) {
        Encoded encoded = encode_residual(prescaled, centroids, norm, exponent, rotation, place);
        encoded.codes = codes;
        return encoded;
    }
    const float scale = unbiased ? precise::divide(norm, tree(unit * centroids, place)) : norm;
    return Encoded{tq_shift_exponent(scale, exponent), 0.0f, codes, 0};
}

/* Values that are not finite give a scale of NaN, and those that are too large one of infinity. */
inline Encoded encode_block(threadgroup const Codebooks &books, float4 quartet, int format,
                            bool unbiased, constant tq_kernel_rotation &rotation, Place place) {
    const uint largest = team_max(largest_magnitude(quartet), place);
    const Encoded zeros = Encoded{0.0f, 0.0f, 0, 0};
    if (largest >= TQ_INFINITY_BITS) return Encoded{NAN, 0.0f, 0, 0};
    if (largest < TQ_SMALLEST_NORMAL_BITS) return zeros;
    const Encoded encoded =
        encode(books, quartet, tq_prescale_exponent(largest), format, unbiased, rotation, place);
    return encoded.scale == 0.0f ? zeros : encoded;
}

inline float4 decode_plane(float4 centroids, float scale, constant tq_kernel_signs &signs,
                           Place place) {
    const float4 unit = rotate_back(centroids, signs, place) * tq_hadamard_gain(place.size);
    return flush(saturate_to(TQ_F32, unit * scale));
}

/* The team's block of `row`. Clears `finite` if a scale is not. */
inline float4 dequantize_block(threadgroup const Codebooks &books, uint64_t row, int format,
                               constant tq_kernel_rotation &rotation, Place place,
                               thread bool &finite) {
    const uint64_t block = block_address(row, format, place.block);
    float4 sum = float4(0.0f);
    for (int index = 0; index < tq_planes_per_block(format); index++) {
        const Plane plane = open_plane(block, format, place.size, index);
        finite = finite && tq_is_finite(plane.scale);
        const float4 centroids = unpack_quartet(books, plane, place.quartet) * plane.factor;
        sum = flush(sum + decode_plane(centroids, plane.scale, rotation.planes[index], place));
    }
    return saturate_to(TQ_F32, sum);
}

inline void store_codes(uint64_t address, uint codes, int bits, int quartet) {
    switch (bits) {
    case 8: at<uint>(address)[quartet] = codes; return;
    case 4: at<ushort>(address)[quartet] = ushort(codes); return;
    case 2: at<uchar>(address)[quartet] = uchar(codes); return;
    default: break; /* any other width */
    }
    /* Two threads always have whole bytes between them. */
    const uint64_t next = simd_shuffle_xor(codes, ushort(1));
    if (quartet % 2 != 0) return;
    const uint64_t pair = codes | next << (TQ_MTL_QUARTET * bits);
    for (int i = 0; i < bits; i++)
        at<uchar>(address)[quartet / 2 * bits + i] = uchar(pair >> 8 * i);
}

inline void store_block(uint64_t block, int format, Encoded encoded, Place place) {
    uint header = tq_bits_of(encoded.scale);
    store_codes(block + TQ_SCALE_BYTES, encoded.codes, tq_plane_bits(format, 0), place.quartet);
    if (tq_planes_per_block(format) == 2) {
        store_codes(block + uint64_t(tq_codes_offset(format, 1, place.size)), encoded.signs, 1,
                    place.quartet);
        header = tq_header_of_two(encoded.scale, encoded.residual_scale);
    }
    if (place.quartet == 0) at<uint>(block)[0] = header;
}

/* Writes the team's block of `row`. Returns 0, TQ_FAULT_INPUT or TQ_FAULT_INPUT_RANGE. */
inline int quantize_block(threadgroup const Codebooks &books, float4 quartet, uint64_t row,
                          int format, bool unbiased, constant tq_kernel_rotation &rotation,
                          Place place) {
    const Encoded encoded = encode_block(books, quartet, format, unbiased, rotation, place);
    if (tq_magnitude(encoded.scale) > TQ_INFINITY_BITS) return TQ_FAULT_INPUT;
    if (!tq_is_finite(encoded.scale) || !tq_is_finite(encoded.residual_scale)) {
        return TQ_FAULT_INPUT_RANGE;
    }
    store_block(block_address(row, format, place.block), format, encoded, place);
    return 0;
}
