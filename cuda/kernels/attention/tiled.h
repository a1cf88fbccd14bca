// The general attention kernel for a tq_batch: any widths, head sizes and options. It takes the
// steps of the kernel for rows, on one sequence of the batch, and adds what a page's means
// contribute.
#pragma once

#include "kernels/attention/steps.h"
#include "kernels/requests.h"

namespace tq::gpu {

// Each row also keeps a block of means in shared memory, which leaves room for fewer.
using TiledDecodeTeam = TeamShape<1, 1, 32, 12, true>;
// Without tensor cores, a second side would not fit the registers.
using TiledPrefillTeam = TeamShape<2, TQ_HAS_TENSOR_CORES ? 2 : 1, 64, 4, true>;

template <typename Team> struct TiledMemory {
    Staged<Team> staged;
    // The means of the values that a row has seen, averaged by their pages' weights.
    alignas(Wide) float means[Team::kRows][TQ_BLOCK];
    tq_sequence sequence; // only where its tokens lie
    Problem problem;      // of that sequence alone
    tq_walk walk;
    int request;
};

template <typename Team> TQ_DEVICE TiledMemory<Team> &tiled_memory() {
    return *as<TiledMemory<Team>>(shared_memory());
}

template <typename Team> TQ_DEVICE float *own_means() {
    return tiled_memory<Team>().means[Team::member() * Team::kWarpRows];
}

// Field by field, here and below: clang for AMD copies a whole struct through scratch memory.
TQ_DEVICE void keep_rows(tq_kernel_rows &to, const tq_kernel_rows &from) {
    to.data = from.data;
    to.row_stride = from.row_stride;
    to.head_stride = from.head_stride;
    to.format = from.format;
}

TQ_DEVICE void keep_places(tq_sequence &to, const tq_sequence &from) {
    keep_rows(to.sink_keys, from.sink_keys);
    keep_rows(to.sink_values, from.sink_values);
    to.pages = from.pages;
    to.cooling = from.cooling;
    to.sinks.begin = from.sinks.begin;
    to.tiled.begin = from.tiled.begin;
    to.due = {from.due.begin, from.due.end};
}

TQ_DEVICE void describe_sequence(const BatchArgs &args, const tq_sequence &sequence, int request,
                                 Problem &to) {
    const tq_batch &batch = args.batch;
    to.fault = tq_fault_of(&batch, request);
    keep_rows(to.queries, sequence.queries);
    keep_rows(to.mask, batch.mask);
    if (to.mask.data) to.mask.data += sequence.start * to.mask.row_stride;
    to.alibi_slopes = batch.alibi_slopes;
    to.mask_scales = batch.mask_scales;
    to.length = nullptr;
    to.query_position = sequence.position;
    to.sliding_window = batch.sliding_window;
    to.causal = batch.causal;
    to.group = batch.group;
    to.key_dim = batch.key_dim;
    to.value_dim = batch.value_dim;
    to.scale = batch.scale;
    to.softcap = batch.softcap;
    to.key_rotation = batch.key_rotation;
    to.value_rotation = batch.value_rotation;
    to.partials = args.partials;
    const int64_t first = args.partials.index(0, sequence.start * batch.group, 0, 0);
    to.partials.outputs += first * TQ_BLOCK;
    to.partials.denominators += first;
}

// Also fills in TiledMemory. Returns false if the thread block's slot holds no rows.
template <typename Team> TQ_DEVICE bool find_tiled_team(const BatchArgs &args, Team &team) {
    const tq_batch &batch = args.batch;
    const int splits = args.partials.splits;
    int index = block_index();
    team.value_block = index % args.partials.value_blocks;
    index /= args.partials.value_blocks;
    team.split = index % splits;
    index /= splits;
    team.kv_head = index % batch.kv_heads;
    // The last rows go first: under a causal mask they have the most to do.
    const tq_group group = tq_group_in_slot(
        &batch, Team::kRows, tq_most_groups(&batch, Team::kRows) - 1 - index / batch.kv_heads);
    const tq_sequence sequence = tq_sequence_of(&batch, group.request);
    if (sequence.count <= 0 || group.index >= tq_count_groups(sequence, batch.group, Team::kRows)) {
        return false;
    }
    team.rows = tq_rows_of_group(sequence, batch.group, Team::kRows, group.index);
    if (thread_index() == 0) {
        TiledMemory<Team> &memory = tiled_memory<Team>();
        keep_places(memory.sequence, sequence);
        describe_sequence(args, sequence, group.request, memory.problem);
        memory.walk = tq_plan_walk(&batch, sequence, team.rows, Team::kTokens);
        memory.request = group.request;
    }
    Team::sync();
    return true;
}

// Gives the prepared queries, as their offsets, their products with one block of the keys' means.
template <typename Team>
TQ_DEVICE void score_means(const Attender<Team> &self, const Stretch &step, int first) {
    using Block = OctetSlice<TQ_BLOCK>;
    const Problem &problem = self.args;
    const int dim = problem.key_dim;
    const Block means = load_slice<Block>(means_of_side(step.keys, step.first_row, dim, first),
                                          TQ_BF16, 0, dim - first);
    const int count = self.team.row_count();
    const int first_row = self.team.first_row();
    QueryRow *queries = own_queries<Team>();
    sync_warp();
    TQ_NO_UNROLL
    for (int base = 0; base < count; base += kOctetsInWarp) {
        const int index = base + octet_in_warp();
        const RowOwner owner =
            owner_of(problem, self.team.kv_head, first_row + tq_min(index, count - 1));
        const Block query = load_slice<Block>(row_at(problem.queries, owner.head, owner.query),
                                              problem.queries.format, first, dim);
        float sum = 0.0f;
        TQ_UNROLL
        for (int i = 0; i < Block::kCount; i++) sum = fmaf(query[i], means[i], sum);
        sum = sum_over<kOctet>(sum);
        if (index < count && lane_in_octet() == 0) queries[index].offset = problem.scale * sum;
    }
    sync_warp();
}

// Follows the step that the softmax has just taken. A lane has four channels of every row.
template <typename Team> TQ_DEVICE void add_means(const Attender<Team> &self, const Stretch &step) {
    const int dim = self.args.value_dim;
    const int first = self.team.value_block * TQ_BLOCK;
    const auto *stored = as<uint16_t>(means_of_side(step.values, step.first_row, dim, first));
    float means[4] = {};
    TQ_UNROLL
    for (int i = 0; i < 4; i++) {
        const int channel = i * kWarp + lane_index();
        // A weight of zero would not remove a NaN, and any other has made it a fault.
        if (first + channel < dim && is_finite_bf16(stored[channel])) {
            means[i] = tq_from_bf16(stored[channel]);
        }
    }
    const int count = self.team.row_count();
    float *held = own_means<Team>() + lane_index();
    TQ_UNROLL
    for (int side = 0; side < Team::kSides; side++) {
        const float per_total = reciprocal_or_zero(self.softmax.total[side]);
        TQ_NO_UNROLL
        for (int row = side * kSideRows; row < tq_min(count, (side + 1) * kSideRows); row++) {
            const float kept = shuffle(self.softmax.earlier[side] * per_total, row * kFoursome);
            const float added = shuffle(self.softmax.latest[side] * per_total, row * kFoursome);
            TQ_UNROLL
            for (int i = 0; i < 4; i++) {
                float &mean = held[row * TQ_BLOCK + i * kWarp];
                mean = fmaf(mean, kept, means[i] * added);
            }
        }
    }
}

template <typename Team>
TQ_DEVICE void attend_tiled_step(Attender<Team> &self, const Stretch &step, bool starts_page,
                                 int value_plane) {
    const Problem &problem = self.args;
    const Range terms = terms_of(problem, step.keys.format);
    // Queries that are prepared again lose their offsets.
    const bool needs_means =
        starts_page || problem.key_dim > TQ_BLOCK || terms.begin == kSecondPlane;
    Scores<Team::kTokens> scores = {};
    TQ_NO_UNROLL
    for (int first = 0; first < problem.key_dim; first += TQ_BLOCK) {
        TQ_NO_UNROLL
        for (int term = terms.begin; term < terms.end; term++) {
            require_queries(self, step, first, term, kHalves);
            if (tq_is_quantized(step.keys.format) && term == kFirstPlane && needs_means) {
                score_means(self, step, first);
            }
            if (term != kQueryRemainders) stage_step<true>(self, step, first, term == kSecondPlane);
            add_products<Team>(scores, tq_block_size(problem.key_dim, first));
        }
    }
    add_values(self, scores, step, value_plane);
    if (tq_is_quantized(step.values.format) && value_plane == 0) add_means(self, step);
}

template <typename Team>
TQ_DEVICE void prefetch_side(const tq_side &side, Range tokens, int dim, int first) {
    if (!tq_lies_in_tiles(side.format)) return prefetch_block<Team>(side, tokens, first);
    const tq_tiled_part part = part_of_side(side, dim, first);
    TQ_NO_UNROLL
    for (int at = part.means + thread_index() * kLineBytes; at < part.end;
         at += Team::kWarps * kWarp * kLineBytes) {
        prefetch(side.data + at);
    }
}

// Tiles are addressed from the start of their side, so their `data` does not move with the tokens.
TQ_DEVICE Stretch make_stretch(const tq_page_view &found, const tq_place &place) {
    Stretch stretch = {found.keys, found.values, place.position, place.tokens};
    if (tq_lies_in_tiles(stretch.values.format)) stretch.values.stride = 0;
    if (tq_lies_in_tiles(stretch.keys.format)) stretch.keys.stride = 0;
    if (tq_is_quantized(stretch.keys.format)) stretch.balance = found.balance;
    return stretch;
}

// The splits take the stretches in turn, so that each gets its share of every kind. Attends to
// those whose values lie in `space`, and returns a bit for each space met.
template <typename Team>
TQ_DEVICE int walk_tiles(Attender<Team> &self, const BatchArgs &args, int space) {
    const TiledMemory<Team> &memory = tiled_memory<Team>();
    int spaces = 0;
    TQ_NO_UNROLL
    for (int index = self.team.split; index < tq_walk_length(memory.walk);
         index += args.partials.splits) {
        const tq_place place = tq_place_on_walk(memory.walk, index);
        const tq_page_view found =
            tq_view_at(&args.batch, memory.sequence, memory.request, self.team.kv_head, place);
        const Stretch stretch = make_stretch(found, place);
        if (found.fault == TQ_FAULT_PAGE) report_page(self, stretch);
        if (!check_block(args.batch, memory.request, found)) continue;
        spaces |= spaces_of(stretch.values.format);
        if (!(spaces_of(stretch.values.format) & 1 << space)) continue;

        prefetch_side<Team>(stretch.keys, stretch.tokens, self.args.key_dim, 0);
        prefetch_side<Team>(stretch.values, stretch.tokens, self.args.value_dim,
                            self.team.value_block * TQ_BLOCK);
        TQ_NO_UNROLL
        for (int token = first_step(stretch, Team::kTokens); token < stretch.tokens.end;
             token += Team::kTokens) {
            attend_tiled_step(self, part_of(stretch, token, Team::kTokens),
                              token <= stretch.tokens.begin, space == kResidual);
        }
    }
    return spaces;
}

// Values are summed in the space that they are stored in, so the split is walked for rotated values
// and then for each other space that occurs in it.
template <typename Team>
TQ_KERNEL(Team::kWarps *kWarp, Team::kResidents)
attend_tiled_kernel(TQ_KERNEL_ARGUMENT BatchArgs args) {
    await_earlier_kernels();
    Team team;
    if (!find_tiled_team(args, team)) return;
    clear_wides(own_queries<Team>(), Team::kWarpRows * kRowWides); // rows past the last stay so
    clear_wides(own_means<Team>(), team.row_count() * TQ_BLOCK / 4);
    const Problem &problem = tiled_memory<Team>().problem;
    Attender<Team> self = {problem, team, reach_of_rows(problem, team.rows), {}, {}};
    bool joins = args.continues;
    int spaces = 1 << kRotated;
    TQ_NO_UNROLL
    for (int space = kRotated; spaces >> space != 0; space++) {
        if (!(spaces & 1 << space)) continue;
        reset(self.softmax);
        spaces = walk_tiles(self, args, space);
        if (spaces != 0 && !(spaces & 1 << space)) continue;
        finish_rows(problem, team, self.softmax, space, joins,
                    space == kRotated ? own_means<Team>() : nullptr);
        joins = true;
    }
}

} // namespace tq::gpu
