// Attention by a few query rows. Each warp takes whole stretches and keeps a softmax of its own, so
// the warps of a thread block meet only at the end.
//
// Queries and weights are rounded to 16 bits, which serves every width. Quantized values are summed
// as they are stored, rotated; their means and float values are summed apart.
#pragma once

#include "kernels/fast/decode_products.h"
#include "kernels/fast/results.h"

namespace tq::gpu::fast {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeResidents = 2;    // which leaves registers for loading a side all at once
constexpr int kDecodeExactTokens = 32; // float tokens that have about the bytes of a sealed page
constexpr int kStretchesAtHand = 16;
constexpr float kLeastWeight = 0x1p-111f; // keeps TQ_WIDE_LIMIT / weight finite

TQ_SHARED constexpr Cuts decode_cuts(int sets) {
    return {sets * kSetRows, kDecodeExactTokens, kDecodeWarps};
}

template <int kDim, int kSets> struct DecodeShared {
    static constexpr int kRows = kSets * kSetRows;

    struct Working {
        Stretch stretches[kStretchesAtHand + 1]; // the last is only prefetched
        OperandRow queries[kRows];
        union {
            OperandRow weights[kRows];
            float floats[kRows][TQ_PAGE]; // scores of float keys, then weights of float values
        };
        alignas(16) float decays[kRows];
        alignas(16) float totals[kRows];
        float query_steps[kRows];
    };

    struct Finished {
        alignas(16) float rotated[kRows][kDim];
        alignas(16) float plain[kRows][kDim];
        Denominator denominators[kRows];
    };

    Task task;                              // so that it takes no registers
    alignas(16) float queries[kRows][kDim]; // scaled, for logits in powers of two
    union {
        Working working;
        Finished finished;
    } warps[kDecodeWarps];
};

template <typename T, typename Join> TQ_DEVICE T join_foursomes(T value, Join join) {
    TQ_UNROLL
    for (int mask = kFoursome; mask < kWarp; mask *= 2)
        value = join(value, shuffle_xor(value, mask));
    return value;
}

TQ_DEVICE float sum_over_foursomes(float value) {
    return join_foursomes(value, [](float a, float b) { return a + b; });
}

// What a 1 is worth among operands whose largest is this. NaN if that has no reciprocal.
TQ_DEVICE float step_for(float largest) {
    return tq_bits_of(largest) < tq_bits_of(0x1p126f) ? largest * (1.0f / TQ_WIDE_LIMIT) : NAN;
}

template <int kDim, int kSets> struct Decoder {
    using Shared = DecodeShared<kDim, kSets>;
    using Scores = Results<float, kSets, TQ_PAGE>;
    using Scales = Floats<TQ_BF16, 4>;
    using Means = Floats<TQ_BF16, kDim / kWarp>;
    static constexpr int kRows = Shared::kRows;

    const JobArgs &args;
    typename Shared::Working &own;
    const uint16_t *balance; // that the rounded queries have
    bool has_queries;
    float probes[kSets]; // NaN once a score was not finite
    tq_interval reach[kSets];
    float peak[kSets];
    float total[kSets];
    Results<float, kSets, kDim> rotated;
    PlainSums<kRows, kDim> plain;

    static TQ_DEVICE Shared &shared() { return *as<Shared>(shared_memory()); }
    static TQ_DEVICE int row_in(int set) { return set * kSetRows + lane_in_foursome(); }

    TQ_DEVICE void round_queries() {
        using Block = OctetSlice<kDim>;
        sync_warp();
        TQ_NO_UNROLL
        for (int row = octet_in_warp(); row < kRows; row += kOctetsInWarp) {
            Block query = load_block<Block, TQ_F32>(shared().queries[row]);
            balance_and_rotate(args, query, balance);
            const float largest =
                tq_float_of(tq_max(largest_magnitude(query), tq_bits_of(kLeastWeight)));
            const float factor = TQ_WIDE_LIMIT * fast_reciprocal(largest);
            TQ_UNROLL
            for (int first = 0; first < query.kCount; first += kRun) {
                Wide run;
                TQ_UNROLL
                for (int w = 0; w < 4; w++) {
                    run.words[w] =
                        pack_operands(query[first + 2 * w], query[first + 2 * w + 1], factor);
                }
                *as<Wide>(own.queries[row].at(Block::place(first))) = run;
            }
            if (lane_in_octet() == 0) own.query_steps[row] = step_for(largest);
        }
        sync_warp();
    }

    static TQ_DEVICE void load_scales(Side side, Scales (&scales)[4]) {
        TQ_UNROLL
        for (int i = 0; i < 4; i++) {
            scales[i] = Scales::load(side.scales<kDim>(), kOctet * i + foursome_in_warp());
        }
    }

    static TQ_DEVICE float dot_with_means(int set, Means means) {
        float sums[kSetRows] = {};
        TQ_UNROLL
        for (int row = 0; row < kSetRows; row++) {
            const auto query = Floats<TQ_F32, kDim / kWarp>::load(
                shared().queries[set * kSetRows + row], lane_index());
            TQ_UNROLL
            for (int c = 0; c < kDim / kWarp; c++) sums[row] = fmaf(query[c], means[c], sums[row]);
        }
        return sum_over_foursomes(fold_foursome(sums));
    }

    TQ_DEVICE void score_tiles(Side keys, Scores &scores) {
        const Means means = Means::load(keys.means(), lane_index());
        Scales scales[4];
        load_scales(keys, scales);
        Results<uint32_t, kSets, TQ_PAGE> products;
        float unit = 0.0f;
        with_tile_width(keys.format, [&](auto width) {
            constexpr int kBits = decltype(width)::value;
            multiply_tiles<kBits, kDim>(keys.codes<kDim>(), own.queries, products);
            unit = tq_level_unit(kBits, kDim);
        });
        TQ_UNROLL
        for (int set = 0; set < kSets; set++) {
            const float step = own.query_steps[row_in(set)] * unit;
            const float offset = dot_with_means(set, means);
            TQ_UNROLL
            for (int i = 0; i < scores.kCount; i++) {
                const auto product =
                    static_cast<float>(static_cast<int32_t>(products.entries[set][i]));
                scores.entries[set][i] = fmaf(product * step, scales[i / 4][i % 4], offset);
            }
        }
    }

    // A lane reads back only what it wrote. Stretches that have no token are left as they were.
    TQ_DEVICE void score_floats(Side keys, tq_interval tokens, Scores &scores) {
        TQ_NO_UNROLL
        for (int first = tokens.begin & -kDecodeExactTokens; first < tokens.end;
             first += kDecodeExactTokens) {
            TQ_NO_UNROLL
            for (int set = 0; set < kSets; set++) {
                with_float_format(keys.format, [&](auto format) {
                    score_rows<decltype(format)::value, kDim>(keys, tokens, first,
                                                              shared().queries + set * kSetRows,
                                                              own.floats[row_in(set)]);
                });
            }
        }
        TQ_UNROLL
        for (int i = 0; i < kSets * scores.kCount; i++) {
            const int set = i / scores.kCount;
            scores.entries[set][i % scores.kCount] =
                own.floats[row_in(set)][output_of(i % scores.kCount)];
        }
        sync_warp();
    }

    // Turns a set's scores into weights, and brings the earlier sums to their peak.
    TQ_DEVICE void weigh(int set, tq_interval seen, float (&scores)[Scores::kCount]) {
        float &probe = probes[set];
        if (is_whole(seen)) {
            for (const float score : scores) probe = fmaf(score, 0.0f, probe);
        } else {
            TQ_UNROLL
            for (int i = 0; i < Scores::kCount; i++) {
                const bool is_seen = tq_contains(seen, output_of(i));
                probe = fmaf(is_seen ? scores[i] : 0.0f, 0.0f, probe);
                scores[i] = is_seen ? scores[i] : -INFINITY;
            }
        }
        float top = peak[set];
        for (const float score : scores) top = fmaxf(top, score);
        top = join_foursomes(top, [](float a, float b) { return fmaxf(a, b); });
        const float decay = fast_exp2(peak[set] - top);
        float sum = 0.0f;
        for (float &score : scores) sum += score = fast_exp2(score - top);
        sum = sum_over_foursomes(sum);
        peak[set] = top;
        total[set] = fmaf(total[set], decay, sum);
        for (float &entry : rotated.entries[set]) entry *= decay;
        if (foursome_in_warp() > 0) return;
        own.decays[row_in(set)] = decay;
        own.totals[row_in(set)] = sum;
    }

    TQ_DEVICE void decay_plain_sums() {
        const auto decays = Floats<TQ_F32, kRows>::load(own.decays, 0);
        TQ_UNROLL
        for (int row = 0; row < kRows; row++) {
            for (float &sum : plain.sums[row]) sum *= decays[row];
        }
    }

    // A token's scale goes into its weight. Returns what one step of the rounded weights is worth.
    TQ_DEVICE float round_weights(int set, float (&weights)[Scores::kCount],
                                  const Scales (&scales)[4]) {
        uint32_t heaviest = tq_bits_of(kLeastWeight);
        TQ_UNROLL
        for (int i = 0; i < Scores::kCount; i++) {
            weights[i] *= scales[i / 4][i % 4];
            heaviest = tq_max(heaviest, tq_bits_of(weights[i]));
        }
        heaviest = join_foursomes(heaviest, [](uint32_t a, uint32_t b) { return tq_max(a, b); });
        const float factor = TQ_WIDE_LIMIT * fast_reciprocal(tq_float_of(heaviest));
        TQ_UNROLL
        for (int i = 0; i < Scores::kCount; i += 4) {
            *as<Scales>(own.weights[row_in(set)].at(output_of(i))) = {
                {pack_operands(weights[i], weights[i + 1], factor),
                 pack_operands(weights[i + 2], weights[i + 3], factor)}};
        }
        return step_for(tq_float_of(heaviest));
    }

    // Those of hidden tokens could be anything.
    static TQ_DEVICE void clear_hidden(Scales (&scales)[4], tq_interval tokens) {
        TQ_UNROLL
        for (int i = 0; i < Scores::kCount; i++) {
            if (!tq_contains(tokens, output_of(i))) {
                scales[i / 4].words[i % 4 / 2] &= 0xffff0000u >> i % 2 * 16;
            }
        }
    }

    TQ_DEVICE void sum_tiles(Side values, Scores &weights, const Scales (&scales)[4]) {
        const Means means = Means::load(values.means(), lane_index());
        float steps[kSets];
        TQ_UNROLL
        for (int set = 0; set < kSets; set++)
            steps[set] = round_weights(set, weights.entries[set], scales);
        sync_warp();
        Results<uint32_t, kSets, kDim> products;
        float unit = 0.0f;
        with_tile_width(values.format, [&](auto width) {
            constexpr int kBits = decltype(width)::value;
            multiply_tiles<kBits, TQ_PAGE>(values.codes<kDim>(), own.weights, products);
            unit = tq_level_unit(kBits, kDim);
        });
        TQ_UNROLL
        for (int set = 0; set < kSets; set++) {
            TQ_UNROLL
            for (int i = 0; i < products.kCount; i++) {
                const auto product =
                    static_cast<float>(static_cast<int32_t>(products.entries[set][i]));
                rotated.entries[set][i] = fmaf(product, steps[set] * unit, rotated.entries[set][i]);
            }
        }
        decay_plain_sums();
        const auto totals = Floats<TQ_F32, kRows>::load(own.totals, 0);
        TQ_UNROLL
        for (int row = 0; row < kRows; row++) plain.add(row, totals[row], means);
    }

    TQ_DEVICE void sum_floats(Side values, tq_interval tokens, const Scores &weights) {
        TQ_UNROLL
        for (int i = 0; i < kSets * weights.kCount; i++) {
            const int set = i / weights.kCount;
            own.floats[row_in(set)][output_of(i % weights.kCount)] =
                weights.entries[set][i % weights.kCount];
        }
        sync_warp();
        decay_plain_sums();
        with_float_format(values.format, [&](auto format) {
            plain.template add_rows<decltype(format)::value>(values, tokens, own.floats);
        });
    }

    // Each side is asked for while the one before it is at work.
    TQ_DEVICE void attend(const Stretch &stretch, const Stretch &next) {
        prefetch_side<kDim>(stretch, TQ_VALUES);
        const Side keys = stretch.sides[TQ_KEYS];
        Scores scores;
        if (keys.is_tiled()) {
            if (!has_queries || stretch.balance != balance) {
                has_queries = true;
                balance = stretch.balance;
                round_queries();
            }
            score_tiles(keys, scores);
        } else {
            score_floats(keys, stretch.tokens, scores);
        }

        prefetch_side<kDim>(next, TQ_KEYS);
        const Side values = stretch.sides[TQ_VALUES];
        Scales scales[4] = {};
        if (values.is_tiled()) load_scales(values, scales);
        TQ_UNROLL
        for (int set = 0; set < kSets; set++)
            weigh(set, seen_in(stretch, reach[set]), scores.entries[set]);
        if (values.is_tiled()) {
            if (!is_whole(stretch.tokens)) clear_hidden(scales, stretch.tokens);
            sum_tiles(values, scores, scales);
        } else {
            sum_floats(values, stretch.tokens, scores);
        }
    }

    TQ_DEVICE void leave_sums(typename Shared::Finished &to) const {
        TQ_UNROLL
        for (int set = 0; set < kSets; set++) {
            TQ_UNROLL
            for (int i = 0; i < rotated.kCount; i++) {
                to.rotated[row_in(set)][output_of(i)] = rotated.entries[set][i];
            }
            if (foursome_in_warp() == 0) to.denominators[row_in(set)] = {peak[set], total[set]};
        }
        TQ_UNROLL
        for (int i = 0; i < kRows * plain.kChannels; i++) {
            const int row = i / plain.kChannels;
            const int c = i % plain.kChannels;
            to.plain[row][lane_index() * plain.kChannels + c] = plain.sums[row][c];
        }
    }
};

// Joins the warps' sums of one row, in an octet. Returns whether they are finite.
template <int kDim, int kSets>
TQ_DEVICE bool join_warps(const JobArgs &args, const Task &task, int row) {
    using Block = OctetSlice<kDim>;
    const auto &warps = Decoder<kDim, kSets>::shared().warps;
    Denominator all = {-tq_largest_value(TQ_F32), 0.0f};
    for (const auto &warp : warps) all.peak = fmaxf(all.peak, warp.finished.denominators[row].peak);
    Block rotated = {};
    Block plain = {};
    for (const auto &warp : warps) {
        const Denominator denominator = warp.finished.denominators[row];
        const float decay = fast_exp2(denominator.peak - all.peak);
        all.sum = fmaf(denominator.sum, decay, all.sum);
        const Block own_rotated = load_block<Block, TQ_F32>(warp.finished.rotated[row]);
        const Block own_plain = load_block<Block, TQ_F32>(warp.finished.plain[row]);
        TQ_UNROLL
        for (int i = 0; i < Block::kCount; i++) {
            rotated[i] = fmaf(own_rotated[i], decay, rotated[i]);
            plain[i] = fmaf(own_plain[i], decay, plain[i]);
        }
    }
    const float per_sum = all.sum > 0.0f ? fast_reciprocal(all.sum) : 0.0f;
    multiply(rotated, per_sum * tq_hadamard_gain(kDim));
    rotate_back(rotated, args.batch.value_rotation.planes[0]);
    TQ_UNROLL
    for (int i = 0; i < Block::kCount; i++) plain[i] = fmaf(plain[i], per_sum, rotated[i]);
    return finish_row(args, task, row, plain, natural_denominator(all.peak, all.sum));
}

template <int kDim, int kSets>
TQ_KERNEL(kDecodeWarps *kWarp, kDecodeResidents)
decode_kernel(TQ_KERNEL_ARGUMENT JobArgs args) {
    using Self = Decoder<kDim, kSets>;
    await_earlier_kernels();
    const Task task = find_task(args, decode_cuts(kSets));
    if (task.request == kNoRequest) return;
    auto &shared = Self::shared();
    const int warp = uniform_warp_index();
    Self self = {args, shared.warps[warp].working, nullptr, false, {}, {}, {}, {}, {}, {}};
    const auto look_ahead = [&](const Task &own, int first) {
        if (lane_index() <= kStretchesAtHand) {
            self.own.stretches[lane_index()] = find_stretch(
                args, own, kDecodeExactTokens, (first + lane_index()) * kDecodeWarps + warp);
        }
        sync_warp();
    };

    const int query_row = thread_index() / kOctet;
    OctetSlice<kDim> query = {};
    int bad_row = -1;
    if (query_row < Self::kRows) query = load_query<OctetSlice<kDim>>(args, task, query_row);
    look_ahead(task, 0);
    prefetch_side<kDim>(self.own.stretches[0], TQ_KEYS);
    if (query_row < Self::kRows) {
        multiply(query, args.batch.scale * kLog2E);
        store_block<TQ_F32>(shared.queries[query_row], query);
        if (largest_magnitude(query) >= TQ_INFINITY_BITS) bad_row = query_row;
    }
    TQ_UNROLL
    for (int set = 0; set < kSets; set++) {
        self.reach[set] = reach_of(args, task, Self::row_in(set));
        self.peak[set] = -tq_largest_value(TQ_F32);
    }
    const int count = divide_up(task.stretches - warp, kDecodeWarps);
    if (thread_index() == 0) shared.task = task;
    sync_block();

    TQ_NO_UNROLL
    for (int index = 0; index < count; index++) {
        const int slot = index % kStretchesAtHand;
        if (slot == 0 && index > 0) look_ahead(shared.task, index);
        const Stretch &stretch = self.own.stretches[slot];
        if (stretch.tokens.begin < stretch.tokens.end) self.attend(stretch, (&stretch)[1]);
        sync_warp();
    }

    self.leave_sums(shared.warps[warp].finished);
    TQ_UNROLL
    for (int set = 0; set < kSets; set++) {
        if (!tq_is_finite(self.probes[set])) bad_row = Self::row_in(set);
    }
    sync_block();
    const int row = warp * kOctetsInWarp + octet_in_warp();
    if (warp < kSets && !join_warps<kDim, kSets>(args, shared.task, row)) bad_row = row;
    if (any_lane(bad_row >= 0)) report_cause<kDim>(args, shared.task, kDecodeExactTokens, bad_row);
}

} // namespace tq::gpu::fast
