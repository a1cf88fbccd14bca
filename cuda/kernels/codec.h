// The quantize and dequantize kernels. A thread block takes one block of each of a range of rows,
// with a row for each foursome at a time.
#pragma once

#include "kernels/decode.h"
#include "kernels/encode.h"

namespace tq::gpu {

constexpr int kCodecThreads = 128;
constexpr int kCodecRows = kCodecThreads / kFoursome;
constexpr int kCodecResidents = 4;

struct CodecArgs : tq_gpu_codec {
    int range_rows;
};

struct RowRange {
    int first_value;
    int64_t first_row;
    int count;
};

TQ_DEVICE RowRange find_range(const CodecArgs &args) {
    const int blocks = tq_block_count(args.dim);
    const int64_t first_row = int64_t{block_index() / blocks} * args.range_rows;
    return {block_index() % blocks * TQ_BLOCK, first_row,
            static_cast<int>(tq_min<int64_t>(args.count - first_row, args.range_rows))};
}

// A foursome past the range's end repeats its last row, and writes nothing.
struct Turn {
    int64_t row;
    bool exists;
};

// Also prefetches, from byte `offset` of the foursome's next row.
TQ_DEVICE Turn take_turn(const CodecArgs &args, const RowRange &range, int base, int offset) {
    const int index = base + thread_index() / kFoursome;
    const int64_t row = range.first_row + tq_min(index, range.count - 1);
    if (index + kCodecRows < range.count)
        prefetch(row_at(args.input, 0, row + kCodecRows) + offset);
    return {row, index < range.count};
}

template <int kSize>
TQ_DEVICE void quantize_as(const CodecArgs &args, const RowRange &range, int format) {
    const Encoder encoder = make_encoder(format, args.unbiased != 0, kSize);
    const int offset = tq_block_offset(args.output.format, range.first_value);
    const int value_bytes = args.input.format == TQ_F32 ? 4 : 2;
    for (int base = 0; base < range.count; base += kCodecRows) {
        const int quarter = range.first_value + lane_in_foursome() * (kSize / kFoursome);
        const auto [row, exists] =
            take_turn(args, range, base, tq_min(quarter, args.dim - 1) * value_bytes);
        const auto block = load_slice<FoursomeSlice<kSize>>(
            row_at(args.input, 0, row), args.input.format, range.first_value, args.dim);
        const uint32_t largest = largest_magnitude(block);
        if (largest >= TQ_INFINITY_BITS) report(args.fault, TQ_FAULT_INPUT, TQ_FAULT_NO_HEAD, row);
        const Destination to = {row_at(args.output, 0, row) + offset, exists};
        if (!encode(to, block, largest, encoder, args.rotation)) {
            report(args.fault, TQ_FAULT_INPUT_RANGE, TQ_FAULT_NO_HEAD, row);
        }
    }
}

// Two planes take every register, so they get a loop that holds nothing for the other formats.
template <int kSize> TQ_DEVICE void quantize_rows(const CodecArgs &args, const RowRange &range) {
    if (args.output.format == TQ_TQ3_QJL) return quantize_as<kSize>(args, range, TQ_TQ3_QJL);
    quantize_as<kSize>(args, range, args.output.format);
}

TQ_KERNEL(kCodecThreads, kCodecResidents) quantize_kernel(TQ_KERNEL_ARGUMENT CodecArgs args) {
    const RowRange range = find_range(args);
    if (tq_block_size(args.dim, range.first_value) == TQ_BLOCK) {
        quantize_rows<TQ_BLOCK>(args, range);
    } else {
        quantize_rows<TQ_HALF_BLOCK>(args, range);
    }
}

template <int kSize>
TQ_DEVICE FoursomeSlice<kSize> decode_plane(const CodecArgs &args, const uint8_t *block,
                                            int64_t row, int plane, const Codebook &codebook) {
    const float scale = tq_scale_in_header(*as<uint32_t>(block), args.input.format, plane);
    const Codes<kSize> codes =
        load_codes<kSize>(block + tq_codes_offset(args.input.format, plane, kSize), codebook.bits);
    if (!tq_is_finite(scale)) report(args.fault, TQ_FAULT_SCALE, TQ_FAULT_NO_HEAD, row);
    return decode(codes, codebook, scale, args.rotation.planes[plane]);
}

template <int kSize> TQ_DEVICE void dequantize_rows(const CodecArgs &args, const RowRange &range) {
    const int format = args.input.format;
    const Codebook codebook = make_codebook(tq_plane_bits(format, 0), kSize);
    const int offset = tq_block_offset(format, range.first_value);
    for (int base = 0; base < range.count; base += kCodecRows) {
        const auto [row, exists] = take_turn(args, range, base, offset);
        const uint8_t *block = row_at(args.input, 0, row) + offset;

        FoursomeSlice<kSize> values = decode_plane<kSize>(args, block, row, 0, codebook);
        if (format == TQ_TQ3_QJL) {
            const auto residual = decode_plane<kSize>(
                args, block, row, 1, make_codebook(tq_plane_bits(TQ_TQ3_QJL, 1), kSize));
            TQ_UNROLL
            for (int i = 0; i < values.kCount; i++) {
                values[i] += residual[i];
            }
            limit_range(values);
        }
        if (exists) {
            store_slice(row_at(args.output, 0, row), args.output.format, range.first_value,
                        args.dim, values);
        }
    }
}

TQ_KERNEL(kCodecThreads, kCodecResidents) dequantize_kernel(TQ_KERNEL_ARGUMENT CodecArgs args) {
    const RowRange range = find_range(args);
    if (tq_block_size(args.dim, range.first_value) == TQ_BLOCK) {
        dequantize_rows<TQ_BLOCK>(args, range);
    } else {
        dequantize_rows<TQ_HALF_BLOCK>(args, range);
    }
}

} // namespace tq::gpu
