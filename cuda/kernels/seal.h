// "Sealing" of docs/format.md, in two kernels. The first takes a page's statistics and chooses its
// keys' format; the second writes the rows.
#pragma once

#include "format/balance.h"
#include "format/guard.h"
#include "format/pages.h"
#include "kernels/encode.h"

namespace tq::gpu {

constexpr int kPlanThreads = 512;
constexpr int kFillThreads = 128;
constexpr int kFillRows = kFillThreads / kFoursome;
constexpr int kFillGroups = TQ_PAGE / kFillRows;

// ---- Planning: a thread block for each head, and an octet for each channel ---------------------

// The arrays lie in shared memory, with an entry for each channel.
struct Statistics {
    uint32_t *largest;     // an entry for each warp instead
    tq_energies *energies; // in the end, those of the balanced channel
    uint16_t *means;
    uint16_t *balances;
};

TQ_SHARED size_t statistics_bytes(int dim) {
    return kPlanThreads / kWarp * sizeof(uint32_t) +
           dim * (sizeof(tq_energies) + 2 * sizeof(uint16_t));
}

TQ_DEVICE Statistics place_statistics(int dim) {
    uint32_t *largest = as<uint32_t>(shared_memory());
    tq_energies *energies = as<tq_energies>(largest + kPlanThreads / kWarp);
    uint16_t *conditioning = as<uint16_t>(energies + dim);
    return {largest, energies, conditioning, conditioning + dim};
}

// One lane's tokens of a channel: every eighth, so that the tree ends across the lanes.
constexpr int kColumn = TQ_PAGE / kOctet;
struct Column {
    float values[kColumn];
};

TQ_DEVICE Column load_column(const tq_kernel_rows &keys, int channel) {
    Column column;
    TQ_UNROLL
    for (int i = 0; i < kColumn; i++) {
        const uint8_t *row = row_at(keys, block_index(), i * kOctet + lane_in_octet());
        column.values[i] = tq_flush(load_value(row, keys.format, channel));
    }
    return column;
}

// Flushing changes nothing in a sum of prescaled squares, so one tree serves both statistics.
TQ_DEVICE float column_mean(Column column) {
    TQ_UNROLL
    for (int i = kColumn - 1; i > 0; i--) {
        float &parent = column.values[tree_parent(i)];
        parent = tq_flush(parent + column.values[i]);
    }
    float sum = column.values[0];
    TQ_UNROLL
    for (int mask = kOctet / 2; mask > 0; mask /= 2) sum = tq_flush(sum + shuffle_xor(sum, mask));
    return tq_flush(sum * (1.0f / TQ_PAGE));
}

// A key that is not finite spoils its channel's mean, and so every row. It is named before they
// are.
TQ_DEVICE void report_bad_keys(const tq_gpu_seal &args, const Column &column) {
    TQ_UNROLL
    for (int i = 0; i < kColumn; i++) {
        if (tq_is_finite(column.values[i])) continue;
        report(args.fault, TQ_FAULT_KEY, block_index(), i * kOctet + lane_in_octet());
    }
}

// Finds the means, and returns the even exponent of the centred page.
TQ_DEVICE int centre_page(const tq_gpu_seal &args, const Statistics &statistics) {
    uint32_t largest = 0;
    for (int base = 0; base < args.key_dim; base += kPlanThreads / kOctet) {
        const int channel = base + thread_index() / kOctet;
        const Column column = load_column(args.keys, tq_min(channel, args.key_dim - 1));
        report_bad_keys(args, column);
        const uint16_t mean = tq_to_bf16(column_mean(column));
        if (channel < args.key_dim && lane_in_octet() == 0) statistics.means[channel] = mean;
        for (const float key : column.values) {
            largest = tq_max(largest, tq_magnitude(tq_centre(key, tq_from_bf16(mean))));
        }
    }
    largest = max_over<kWarp>(largest);
    if (lane_index() == 0) statistics.largest[warp_index()] = largest;
    sync_block();
    largest = max_over<kWarp>(statistics.largest[lane_index() % (kPlanThreads / kWarp)]);
    return tq_centred_exponent(largest);
}

TQ_DEVICE void measure_energies(const tq_gpu_seal &args, const Statistics &statistics,
                                int exponent) {
    for (int base = 0; base < args.key_dim; base += kPlanThreads / kOctet) {
        const int own = base + thread_index() / kOctet;
        const int channel = tq_min(own, args.key_dim - 1);
        Column column = load_column(args.keys, channel);
        for (float &value : column.values) {
            value =
                tq_prescale(tq_centre(value, tq_from_bf16(statistics.means[channel])), exponent);
            value *= value;
        }
        const float energy = column_mean(column);
        if (own >= args.key_dim || lane_in_octet() != 0) continue;
        const int64_t index = int64_t{block_index()} * args.key_dim + channel;
        statistics.energies[channel] = {energy, args.query_sums
                                                    ? args.query_sums[index] / args.observed
                                                    : tq_query_energy(args.scale)};
    }
    sync_block();
}

// The order is fixed, so every warp may as well add it all up as wait for one that does.
TQ_DEVICE tq_energies sum_energies(const Statistics &statistics, int dim) {
    tq_energies sums = {0.0f, 0.0f};
    if (lane_index() == 0) {
        for (int channel = 0; channel < dim; channel++) {
            sums = tq_add_energies(sums, statistics.energies[channel]);
        }
    }
    sync_block();
    return {shuffle(sums.key, 0), shuffle(sums.query, 0)};
}

// Finds the balances, and returns the spread.
TQ_DEVICE float balance_page(const Statistics &statistics, int dim, int exponent) {
    const tq_energies totals = sum_energies(statistics, dim);
    for (int channel = thread_index(); channel < dim; channel += kPlanThreads) {
        const tq_channel_balance found =
            tq_balance_channel(statistics.energies[channel], totals, dim, exponent);
        statistics.balances[channel] = found.stored;
        statistics.energies[channel] = found.energies;
    }
    sync_block();
    return tq_spread(totals, sum_energies(statistics, dim), dim, exponent);
}

TQ_DEVICE void guard_page(const tq_gpu_seal &args, float spread, tq_gpu_page &page) {
    const int format =
        tq_guard(TQ_ROW_LADDER, args.key_format, args.keys.format, spread, args.max_logit_error);
    page.logit_error = tq_predicted_error(format, spread);
    page.key_format = static_cast<uint8_t>(format);
    page.conditioned = tq_is_quantized(format);
}

TQ_DEVICE uint16_t *conditioning_of(const tq_gpu_seal &args, uint8_t *slot, int key_format) {
    return as<uint16_t>(
        slot + tq_page_means_offset(key_format, args.key_dim, args.value_format, args.value_dim));
}

TQ_KERNEL(kPlanThreads, 1) plan_page_kernel(TQ_KERNEL_ARGUMENT tq_gpu_seal args) {
    uint8_t *slot = args.output + block_index() * args.slot_bytes;
    tq_gpu_page page = {
        slot, 0.0f, static_cast<uint8_t>(args.key_format), static_cast<uint8_t>(args.value_format),
        0,    0};
    const Statistics statistics = place_statistics(args.key_dim);
    if (args.condition_keys && tq_is_quantized(args.key_format)) {
        const int exponent = centre_page(args, statistics);
        measure_energies(args, statistics, exponent);
        guard_page(args, balance_page(statistics, args.key_dim, exponent), page);
    }
    if (page.conditioned) {
        uint16_t *to = conditioning_of(args, slot, page.key_format);
        const int count = tq_page_conditioning_bytes(args.key_dim) / 2;
        for (int i = thread_index(); i < count; i += kPlanThreads) {
            to[i] = i < 2 * args.key_dim ? statistics.means[i] : uint16_t{0};
        }
    }
    if (thread_index() == 0) args.pages[block_index()] = page;
}

// ---- Filling: a foursome for each block of a key or a value -----------------------------------

struct SealedRow {
    const uint8_t *from;
    int from_format;
    uint8_t *to;
    int format;
    int dim;
    const uint16_t *means; // and then the balances; or null
};

// Returns the block's largest magnitude, or the limit if its scale overflows.
template <int kSize>
TQ_DEVICE uint32_t fill_block(const SealedRow &row, int first, const tq_kernel_rotation &rotation) {
    FoursomeShare<kSize> block =
        load_share<FoursomeShare<kSize>>(row.from, row.from_format, first, row.dim);
    const uint32_t largest = largest_magnitude(block);
    if (!tq_is_quantized(row.format)) {
        store_share(row.to, row.format, first, row.dim, block);
        return largest;
    }
    if (row.means) {
        const uint16_t *balances = row.means + tq_page_means_bytes(row.dim) / 2;
        TQ_UNROLL
        for (int i = 0; i < block.kCount; i++) {
            const int channel = first + FoursomeShare<kSize>::place(i);
            if (channel >= row.dim) continue;
            block[i] = tq_condition_key(block[i], tq_from_bf16(row.means[channel]),
                                        tq_from_bf16(balances[channel]));
        }
    }
    const Destination to = {row.to + tq_block_offset(row.format, first), true};
    const bool fits = encode(to, block, largest_magnitude(block),
                             make_encoder(row.format, true, kSize), rotation);
    return fits ? largest : tq_max(largest, TQ_SEAL_MAGNITUDE_LIMIT);
}

TQ_DEVICE SealedRow locate_row(const tq_gpu_seal &args, int head, int token, bool is_key) {
    uint8_t *slot = args.output + head * args.slot_bytes;
    if (!is_key) {
        return {row_at(args.values, head, token),
                args.values.format,
                slot + token * tq_bytes_per_row(args.value_format, args.value_dim),
                args.value_format,
                args.value_dim,
                nullptr};
    }
    const tq_gpu_page page = args.pages[head];
    return {row_at(args.keys, head, token),
            args.keys.format,
            slot + tq_page_keys_offset(args.value_format, args.value_dim) +
                token * tq_bytes_per_row(page.key_format, args.key_dim),
            page.key_format,
            args.key_dim,
            page.conditioned ? conditioning_of(args, slot, page.key_format) : nullptr};
}

// Those of a key, then those of a value.
TQ_SHARED int blocks_of_token(const tq_gpu_seal &args) {
    return tq_block_count(args.key_dim) + tq_block_count(args.value_dim);
}

// The grid is heads by a token's blocks by groups of tokens.
TQ_KERNEL(kFillThreads, 1) fill_page_kernel(TQ_KERNEL_ARGUMENT tq_gpu_seal args) {
    const int token = block_index() % kFillGroups * kFillRows + thread_index() / kFoursome;
    const int block = block_index() / kFillGroups % blocks_of_token(args);
    const int head = block_index() / kFillGroups / blocks_of_token(args);
    const int key_blocks = tq_block_count(args.key_dim);
    const bool is_key = block < key_blocks;
    const SealedRow row = locate_row(args, head, token, is_key);

    const int first = (is_key ? block : block - key_blocks) * TQ_BLOCK;
    const uint32_t largest = tq_block_size(row.dim, first) == TQ_BLOCK
                                 ? fill_block<TQ_BLOCK>(row, first, args.rotation)
                                 : fill_block<TQ_HALF_BLOCK>(row, first, args.rotation);
    if (largest >= TQ_INFINITY_BITS) {
        report(args.fault, is_key ? TQ_FAULT_KEY : TQ_FAULT_VALUE, head, token);
    } else if (largest >= tq_seal_limit(row.format)) {
        report(args.fault, is_key ? TQ_FAULT_KEY_RANGE : TQ_FAULT_VALUE_RANGE, head, token);
    }
}

} // namespace tq::gpu
