// "Dot" of docs/format.md. A thread block rounds some queries to integers in shared memory, then
// strides down the keys. Four lanes unpack a block once for all those queries.
#pragma once

#include "kernels/levels.h"
#include "kernels/transform.h"

namespace tq::gpu {

constexpr int kDotThreads = 256; // and keys at a time
constexpr int kDotResidents = 4;
constexpr int kDotQueryBlocks = 64; // what shared memory holds

// One block of a query, padded with zeros. The two parts are those for two planes, or a wide
// query's low and high bytes.
struct DotQuery {
    Wide parts[2][TQ_BLOCK / sizeof(Wide)];
    float steps[2];
};

struct DotArgs : tq_gpu_dot {
    int first_block; // of the rows; the scores so far are those of the blocks before it
    int blocks;
    int queries_per_group;
    int groups;
    int block_bytes; // of a full block; working it out in the kernel would cost registers
};

// The queries of one thread block.
struct DotGroup {
    int64_t first;
    int count;
    DotQuery *prepared; // [block][query]
};

// Byte `byte` of each integer, counting from the lowest, such that the bytes are signed digits.
template <int kSize>
TQ_DEVICE void store_digits(Wide *part, const OctetSlice<kSize> &rotated, float factor, int byte) {
    TQ_UNROLL
    for (int i = 0; i < OctetSlice<TQ_BLOCK>::kCount; i += 4) {
        uint32_t word = 0;
        TQ_UNROLL
        for (int b = 0; b < 4; b++) {
            const int value = i < rotated.kCount ? round_to_int(rotated[i + b] * factor) : 0;
            word |= (static_cast<uint32_t>(value + 128 * byte) >> 8 * byte & 0xff) << 8 * b;
        }
        as<uint32_t>(part)[(OctetSlice<kSize>::place(i)) / 4] = word;
    }
}

template <int kSize>
TQ_DEVICE void prepare_dot_query(const DotArgs &args, int64_t query, int first, DotQuery *to) {
    const int format = args.keys.format;
    OctetSlice<kSize> values = load_slice<OctetSlice<kSize>>(row_at(args.queries, 0, query),
                                                             args.queries.format, first, args.dim);
    const uint32_t magnitude = largest_magnitude(values);
    if (magnitude >= TQ_INFINITY_BITS) report(args.fault, TQ_FAULT_QUERY, TQ_FAULT_NO_HEAD, query);
    const int exponent = tq_prescale_exponent(magnitude);
    prescale(values, exponent);

    TQ_NO_UNROLL
    for (int plane = 0; plane < tq_planes_per_block(format); plane++) {
        OctetSlice<kSize> rotated = values;
        rotate(rotated, args.rotation.planes[plane]);
        const float largest = tq_float_of(largest_magnitude(rotated));
        if (!to) continue;
        const int bits = tq_plane_bits(format, plane);
        const float factor = tq_query_factor(bits, largest);
        store_digits(to->parts[plane], rotated, factor, 0);
        if (tq_query_limit(bits) > TQ_NARROW_LIMIT) store_digits(to->parts[1], rotated, factor, 1);
        if (lane_in_octet() == 0) {
            to->steps[plane] =
                tq_query_step(bits, kSize, largest, tq_hadamard_gain(kSize), exponent);
        }
    }
}

TQ_DEVICE void prepare_dot_queries(const DotArgs &args, const DotGroup &group) {
    const int per_block = divide_up(group.count, kOctetsInWarp);
    for (int item = uniform_warp_index(); item < args.blocks * per_block;
         item += kDotThreads / kWarp) {
        const int block = item / per_block;
        const int index = item % per_block * kOctetsInWarp + octet_in_warp();
        const int64_t query = group.first + tq_min(index, group.count - 1);
        const int first = (args.first_block + block) * TQ_BLOCK;
        DotQuery *to = index < group.count ? &group.prepared[block * group.count + index] : nullptr;
        if (tq_block_size(args.dim, first) == TQ_BLOCK) {
            prepare_dot_query<TQ_BLOCK>(args, query, first, to);
        } else {
            prepare_dot_query<TQ_HALF_BLOCK>(args, query, first, to);
        }
    }
}

// Each lane of a foursome gives its part of four sums, and lane i receives sum i.
TQ_DEVICE int32_t exchange_sums(const uint32_t (&sums)[kFoursome]) {
    const bool upper = lane_in_foursome() & 2;
    const bool odd = lane_in_foursome() & 1;
    const uint32_t a = (upper ? sums[2] : sums[0]) + shuffle_xor(upper ? sums[0] : sums[2], 2);
    const uint32_t b = (upper ? sums[3] : sums[1]) + shuffle_xor(upper ? sums[1] : sums[3], 2);
    return static_cast<int32_t>((odd ? b : a) + shuffle_xor(odd ? a : b, 1));
}

// This lane's span of a query against that of four keys.
TQ_DEVICE int32_t sum_levels(const Wide *part,
                             const uint32_t (&levels)[kFoursome][kSpanLevelWords]) {
    const Wide query[2] = {part[2 * lane_in_foursome()], part[2 * lane_in_foursome() + 1]};
    uint32_t sums[kFoursome];
    TQ_UNROLL
    for (int key = 0; key < kFoursome; key++) {
        int32_t sum = 0;
        TQ_UNROLL
        for (int i = 0; i < kSpanLevelWords; i++) {
            sum = dot_bytes(query[i / 4].words[i % 4], levels[key][i], sum);
        }
        sums[key] = static_cast<uint32_t>(sum);
    }
    return exchange_sums(sums);
}

// Adds one plane of one block to the scores of the warp's 32 keys from `base` on. Each load covers
// eight neighbouring keys, so foursome g serves keys g, g + 8, g + 16 and g + 24.
template <int kBits>
TQ_DEVICE void score_plane(const DotArgs &args, const DotGroup &group, int64_t base, int block,
                           int plane) {
    const int first = (args.first_block + block) * TQ_BLOCK;
    const int size = tq_block_size(args.dim, first);
    const int last = static_cast<int>(tq_min<int64_t>(args.key_count - base, kWarp)) - 1;
    const int own = foursome_in_warp() + 8 * lane_in_foursome();
    const uint8_t *blocks =
        row_at(args.keys, 0, base) + (args.first_block + block) * args.block_bytes;

    const uint32_t header = *as<uint32_t>(blocks + tq_min(own, last) * args.keys.row_stride);
    Span<kBits> spans[kFoursome];
    TQ_UNROLL
    for (int i = 0; i < kFoursome; i++) {
        const uint8_t *key =
            blocks + tq_min(foursome_in_warp() + 8 * i, last) * args.keys.row_stride;
        // Past a short block, any span will do: the query is zero there.
        spans[i] = load_span<kBits>(key + tq_codes_offset(args.keys.format, plane, size),
                                    lane_in_foursome() & (size / kSpan - 1));
    }
    uint32_t levels[kFoursome][kSpanLevelWords];
    TQ_UNROLL
    for (int i = 0; i < kFoursome; i++) unpack_levels<kBits, 0>(spans[i], levels[i]);

    const float scale = tq_flush(tq_scale_in_header(header, args.keys.format, plane));
    if (!tq_is_finite(scale)) {
        report(args.fault, TQ_FAULT_SCALE, TQ_FAULT_NO_HEAD, base + tq_min(own, last));
    }
    TQ_NO_UNROLL
    for (int index = 0; index < group.count; index++) {
        const DotQuery &query = group.prepared[block * group.count + index];
        int32_t sum = sum_levels(query.parts[plane], levels);
        if constexpr (tq_query_limit(kBits) > TQ_NARROW_LIMIT) {
            sum += 256 * sum_levels(query.parts[1], levels);
        }
        if (own > last) continue;
        const float term = tq_flush(static_cast<float>(sum) * query.steps[plane] * scale);
        float *at = as<float>(row_at(args.scores, 0, group.first + index)) + base + own;
        const float score = first == 0 && plane == 0 ? term : tq_flush(*at + term);
        *at = score;
        if (!tq_is_finite(score)) {
            report(args.fault, TQ_FAULT_OVERFLOW, TQ_FAULT_NO_HEAD, group.first + index);
        }
    }
}

template <int kBits> TQ_DEVICE void score_keys(const DotArgs &args, const DotGroup &group) {
    const int64_t step = int64_t{block_count() / args.groups} * kDotThreads;
    int64_t base =
        int64_t{block_index() / args.groups} * kDotThreads + uniform_warp_index() * kWarp;
    for (; base < args.key_count; base += step) {
        TQ_NO_UNROLL
        for (int block = 0; block < args.blocks; block++) {
            score_plane<kBits>(args, group, base, block, 0);
            if (kBits == tq_plane_bits(TQ_TQ3_QJL, 0) && args.keys.format == TQ_TQ3_QJL) {
                score_plane<tq_plane_bits(TQ_TQ3_QJL, 1)>(args, group, base, block, 1);
            }
        }
    }
}

TQ_KERNEL(kDotThreads, kDotResidents) dot_kernel(TQ_KERNEL_ARGUMENT DotArgs args) {
    const int64_t first = int64_t{block_index() % args.groups} * args.queries_per_group;
    const auto count = tq_min<int64_t>(args.query_count - first, args.queries_per_group);
    const DotGroup group = {first, static_cast<int>(count), as<DotQuery>(shared_memory())};
    prepare_dot_queries(args, group);
    sync_block();
    with_width(tq_plane_bits(args.keys.format, 0), [&](auto width) {
        constexpr int kBits = decltype(width)::value;
        if constexpr (tq_code_kind(kBits) == TQ_CODE_SIGN) {
            stop_kernel(); // it is only ever a second plane
        } else {
            score_keys<kBits>(args, group);
        }
    });
}

} // namespace tq::gpu
