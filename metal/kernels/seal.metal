/* Sealing a row page, step for step as docs/format.md has it. measure_page chooses each head's key
 * format and writes its entry, means and balances. fill_page then writes the rows. */
#include "kernels/channels.metal"
#include "kernels/codec.metal"

struct Measures {
    float key_squares[TQ_MTL_MAX_HEAD_DIM];
    ushort means[TQ_MTL_MAX_HEAD_DIM];
    uint peaks[8];
    float key_total;
    float query_total;
    int key_format;
    float logit_error;
};

static_assert(sizeof(Measures) == TQ_MTL_MEASURE_BYTES, "the host reserves this much");

inline Channel open_channel(constant tq_gpu_seal &args, int head, int index, float mean) {
    return Channel{page_rows(args.keys, head, tq_interval{0, TQ_PAGE}), index, mean};
}

/* Finds the means, and returns the even exponent of the centred keys. */
inline int centre(constant tq_gpu_seal &args, threadgroup Measures &measures, int head, int rank) {
    uint largest = 0;
    for (int index = rank; index < args.key_dim; index += TQ_MTL_THREADS) {
        Channel channel = open_channel(args, head, index, 0.0f);
        for (int token = 0; token < TQ_PAGE; token++) {
            /* It would spoil the mean, and so every row: it is named before they are. */
            if (!tq_is_finite(centred_value(channel, token)))
                report(args.fault, TQ_FAULT_KEY, head, token);
        }
        measures.means[index] = tq_to_bf16(mean_over_tokens(channel, false, 0));
        channel.mean = tq_from_bf16(measures.means[index]);
        for (int token = 0; token < TQ_PAGE; token++) {
            largest = max(largest, tq_magnitude(centred_value(channel, token)));
        }
    }
    largest = simd_max(largest);
    if (rank % TQ_MTL_SIMD_WIDTH == 0) measures.peaks[rank / TQ_MTL_SIMD_WIDTH] = largest;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int i = 0; i < TQ_MTL_SIMD_GROUPS; i++) largest = max(largest, measures.peaks[i]);
    return tq_centred_exponent(largest);
}

inline tq_energies energies_of(constant tq_gpu_seal &args, threadgroup const Measures &measures,
                               int head, int channel) {
    const float query =
        args.query_sums == 0
            ? tq_query_energy(args.scale)
            : precise::divide(at<const float>(args.query_sums)[head * args.key_dim + channel],
                              args.observed);
    return tq_energies{measures.key_squares[channel], query};
}

/* Sets the totals, and guards the keys. One thread does this, as the sums run in order. */
inline void choose_format(constant tq_gpu_seal &args, threadgroup Measures &measures, int head,
                          int exponent) {
    const int dim = args.key_dim;
    tq_energies totals = {0.0f, 0.0f};
    for (int channel = 0; channel < dim; channel++) {
        totals = tq_add_energies(totals, energies_of(args, measures, head, channel));
    }
    tq_energies balanced = {0.0f, 0.0f};
    for (int channel = 0; channel < dim; channel++) {
        const tq_energies own = energies_of(args, measures, head, channel);
        balanced =
            tq_add_energies(balanced, tq_balance_channel(own, totals, dim, exponent).energies);
    }
    const float spread = tq_spread(totals, balanced, dim, exponent);
    measures.key_total = totals.key;
    measures.query_total = totals.query;
    measures.key_format =
        tq_guard(TQ_ROW_LADDER, args.key_format, args.keys.format, spread, args.max_logit_error);
    measures.logit_error = tq_predicted_error(measures.key_format, spread);
}

inline uint64_t means_address(constant tq_gpu_seal &args, uint64_t page, int key_format) {
    return page + uint64_t(tq_page_means_offset(key_format, args.key_dim, args.value_format,
                                                args.value_dim));
}

inline void store_conditioning(constant tq_gpu_seal &args, threadgroup const Measures &measures,
                               uint64_t page, int head, int exponent, int rank) {
    device ushort *means = at<ushort>(means_address(args, page, measures.key_format));
    const int dim = args.key_dim;
    device ushort *balances = means + tq_page_means_bytes(dim) / 2;
    const tq_energies totals = {measures.key_total, measures.query_total};
    for (int channel = rank; channel < dim; channel += TQ_MTL_THREADS) {
        const tq_energies own = energies_of(args, measures, head, channel);
        means[channel] = measures.means[channel];
        balances[channel] = tq_balance_channel(own, totals, dim, exponent).stored;
    }
    if (2 * dim + rank < tq_page_conditioning_bytes(dim) / 2) means[2 * dim + rank] = 0;
}

inline void store_entry(constant tq_gpu_seal &args, int head, uint64_t address, int key_format,
                        bool conditioned, float logit_error) {
    device tq_gpu_page &page = at<tq_gpu_page>(args.pages)[head];
    page.data = address;
    page.logit_error = logit_error;
    page.key_format = uint8_t(key_format);
    page.value_format = uint8_t(args.value_format);
    page.conditioned = uint8_t(conditioned);
    page.reserved = 0;
}

/* A threadgroup for each head. */
kernel void measure_page(constant tq_gpu_seal &args [[buffer(0)]],
                         threadgroup Measures &measures [[threadgroup(0)]],
                         uint3 group [[threadgroup_position_in_grid]],
                         uint rank [[thread_index_in_threadgroup]]) {
    const int head = int(group.x);
    const uint64_t page = args.output + uint64_t(head * args.slot_bytes);
    if (args.condition_keys == 0 || !tq_is_quantized(args.key_format)) {
        if (rank == 0) store_entry(args, head, page, args.key_format, false, 0.0f);
        return;
    }
    const int exponent = centre(args, measures, head, int(rank));
    for (int index = int(rank); index < args.key_dim; index += TQ_MTL_THREADS) {
        const Channel channel =
            open_channel(args, head, index, tq_from_bf16(measures.means[index]));
        measures.key_squares[index] = mean_over_tokens(channel, true, exponent);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (rank == 0) choose_format(args, measures, head, exponent);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const bool conditioned = tq_is_quantized(measures.key_format);
    if (conditioned) store_conditioning(args, measures, page, head, exponent, int(rank));
    if (rank == 0) {
        store_entry(args, head, page, measures.key_format, conditioned, measures.logit_error);
    }
}

inline float4 condition(float4 key, uint64_t means, int first, int dim) {
    const float4 centres = load_quartet(means, TQ_BF16, first, dim);
    const float4 balances =
        load_quartet(means + uint64_t(tq_page_means_bytes(dim)), TQ_BF16, first, dim);
    for (int i = 0; i < TQ_MTL_QUARTET && first + i < dim; i++) {
        key[i] = tq_condition_key(key[i], centres[i], balances[i]);
    }
    return key;
}

/* The grid is groups of tokens by heads by blocks: those of a key, then those of a value. */
kernel void fill_page(constant tq_gpu_seal &args [[buffer(0)]],
                      threadgroup Codebooks &books [[threadgroup(0)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint rank [[thread_index_in_threadgroup]]) {
    load_codebooks(books, centroid_halves, int(rank));
    const uint key_blocks = uint(tq_block_count(args.key_dim));
    const bool is_key = group.z < key_blocks;
    const int dim = is_key ? args.key_dim : args.value_dim;
    const int64_t token = team_row(dim, group.x, int(rank));
    const Place place = team_place(dim, is_key ? group.z : group.z - key_blocks, int(rank));
    if (token >= TQ_PAGE || !in_team(place)) return;

    constant tq_kernel_rows &input = is_key ? args.keys : args.values;
    device const tq_gpu_page &page = at<const tq_gpu_page>(args.pages)[group.y];
    const int format = is_key ? page.key_format : page.value_format;
    const int first = first_channel(place);
    float4 quartet = load_quartet(row_address(input, group.y, token), input.format, first, dim);
    const uint largest = team_max(largest_magnitude(quartet), place);
    if (largest >= TQ_INFINITY_BITS) {
        report(args.fault, is_key ? TQ_FAULT_KEY : TQ_FAULT_VALUE, group.y, token);
        return;
    }
    const int skipped = is_key ? tq_page_keys_offset(args.value_format, args.value_dim) : 0;
    const uint64_t row = page.data + uint64_t(skipped + token * tq_bytes_per_row(format, dim));
    bool fits = largest < tq_seal_limit(format);
    if (fits && tq_is_quantized(format)) {
        if (is_key && page.conditioned != 0) {
            quartet = condition(quartet, means_address(args, page.data, format), first, dim);
        }
        fits = quantize_block(books, quartet, row, format, true, args.rotation, place) == 0;
    } else if (fits) {
        store_quartet(row, format, first, dim, quartet);
    }
    if (!fits) {
        report(args.fault, is_key ? TQ_FAULT_KEY_RANGE : TQ_FAULT_VALUE_RANGE, group.y, token);
    }
}
