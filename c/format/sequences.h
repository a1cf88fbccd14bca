/* How a kernel finds its way in a tq_batch: from a request to its sequence, from the sequence
 * to groups of query rows, and from a group to the stretches of tokens that it attends to. */
#ifndef TQ_FORMAT_SEQUENCES_H
#define TQ_FORMAT_SEQUENCES_H

#include "format/batch.h"

TQ_SHARED tq_interval tq_overlap(tq_interval a, tq_interval b) {
    const int begin = tq_max(a.begin, b.begin);
    const tq_interval both = {begin, tq_max(begin, tq_min(a.end, b.end))};
    return both;
}

/* ---- Sequences ---- */

/* As a sequence's count: report TQ_FAULT_REQUEST, and follow nothing. */
#define TQ_BAD_REQUEST (-1)

TQ_SHARED bool tq_is_in_pools(TQ_ARGUMENTS(tq_batch) batch) { return batch->pools.starts != 0; }

TQ_SHARED tq_kernel_rows tq_rows_from(tq_kernel_rows rows, int64_t first) {
    if (rows.data != 0) rows.data += first * rows.row_stride;
    return rows;
}

TQ_SHARED tq_sequence tq_sequence_in_pools(TQ_ARGUMENTS(tq_batch) batch, int request) {
    const tq_paged_rule rule = TQ_COPY(tq_paged_rule, batch->pools.rule);
    const int start = TQ_ENTRY(int32_t, batch->pools.starts, request);
    const int end = TQ_ENTRY(int32_t, batch->pools.starts, request + 1);
    const int length = TQ_ENTRY(int32_t, batch->pools.lengths, request);
    tq_sequence own = TQ_COPY(tq_sequence, batch->first);
    own.count = start == end ? 0 : TQ_BAD_REQUEST;
    if (!tq_is_valid_request(start, end, length, batch->tokens, batch->most_pages)) return own;

    own.keys = tq_rows_from(own.keys, start);
    own.values = tq_rows_from(own.values, start);
    own.queries = tq_rows_from(own.queries, start);
    own.output = tq_rows_from(own.output, start);
    own.start = start;
    own.count = end - start;
    own.position = length - own.count;
    own.sinks.end = tq_min(rule.sink_tokens, length);
    own.tiled.begin = rule.sink_tokens;
    own.tiled.end = tq_max(rule.sink_tokens, length);
    own.due.begin = tq_pages_due(rule, length - own.count);
    own.due.end = tq_pages_due(rule, length);
    own.first_seal = tq_clamp_position(
        (int64_t)tq_page_position(rule, own.due.begin) + TQ_PAGE + rule.hot_window, length);
    return own;
}

/* A request with no rows has a count of 0, and nothing else about it is meant. */
TQ_SHARED tq_sequence tq_sequence_of(TQ_ARGUMENTS(tq_batch) batch, int request) {
    if (tq_is_in_pools(batch)) return tq_sequence_in_pools(batch, request);
    if (batch->sequences != 0) return TQ_ENTRY(tq_sequence, batch->sequences, request);
    tq_sequence own = TQ_COPY(tq_sequence, batch->first);
    if (batch->length != 0) {
        const int length = TQ_ENTRY(int32_t, batch->length, 0);
        const tq_interval held = {0, length};
        own.position = (int64_t)length - own.count;
        own.sinks = tq_overlap(own.sinks, held);
        own.tiled = tq_overlap(own.tiled, held);
    }
    return own;
}

TQ_SHARED int tq_start_of(TQ_ARGUMENTS(tq_batch) batch, int request) {
    if (tq_is_in_pools(batch)) return TQ_ENTRY(int32_t, batch->pools.starts, request);
    return batch->sequences != 0 ? TQ_ENTRY(tq_sequence, batch->sequences, request).start : 0;
}

/* The last request that starts at or before a token of the batch. Its sequence may not reach it. */
TQ_SHARED int tq_request_of(TQ_ARGUMENTS(tq_batch) batch, int token) {
    int low = 0;
    for (int high = batch->requests; high - low > 1;) {
        const int middle = low + (high - low) / 2;
        if (tq_start_of(batch, middle) <= token) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The tokens of the batch that are not padding. */
TQ_SHARED tq_interval tq_real_tokens(TQ_ARGUMENTS(tq_batch) batch) {
    const tq_interval all = {0, batch->tokens};
    if (!tq_is_in_pools(batch)) return all;
    return tq_rows_of_requests(tq_start_of(batch, 0), tq_start_of(batch, batch->requests),
                               batch->tokens);
}

/* The positions that a query may see, before any mask. */
TQ_SHARED tq_interval tq_reach_in(TQ_ARGUMENTS(tq_batch) batch, int64_t position, int query) {
    return tq_reach_of(tq_make_visibility(position, batch->causal != 0, batch->sliding_window),
                       query);
}

/* ---- Groups of rows ----
 *
 * The queries of a KV head form rows, position by position: row r is query r / group, of the head
 * r % group. A group has up to `size` of them, which divides TQ_PAGE, and all its rows see the same
 * pages sealed. */

/* The rows that see none of the due pages sealed. */
TQ_SHARED int tq_rows_before_seal(tq_sequence sequence, int group) {
    if (sequence.due.begin == sequence.due.end) return sequence.count * group;
    return tq_clamp_position(sequence.first_seal - sequence.position, sequence.count) * group;
}

TQ_SHARED int tq_count_groups(tq_sequence sequence, int group, int size) {
    const int before = tq_rows_before_seal(sequence, group);
    return (before + size - 1) / size + (sequence.count * group - before + size - 1) / size;
}

TQ_SHARED tq_interval tq_rows_of_group(tq_sequence sequence, int group, int size, int index) {
    const int before = tq_rows_before_seal(sequence, group);
    const int later = index - (before + size - 1) / size;
    const int begin = later < 0 ? index * size : before + later * size;
    const tq_interval rows = {begin,
                              tq_min(begin + size, later < 0 ? before : sequence.count * group)};
    return rows;
}

/* A grid has a slot for each group. A request's slots start at a bound on the groups before it, so
 * no kernel has to add those up. The bound counts by token or by row, whichever wastes fewer. */
TQ_SHARED int64_t tq_groups_before(int64_t start, int request, int group, int size, bool by_token) {
    return by_token ? start * ((group + size - 1) / size)
                    : start * group / size + 2 * (int64_t)request;
}

TQ_SHARED bool tq_counts_groups_by_token(TQ_ARGUMENTS(tq_batch) batch, int size) {
    return tq_groups_before(batch->tokens, batch->requests, batch->group, size, true) <
           tq_groups_before(batch->tokens, batch->requests, batch->group, size, false);
}

/* The slots. No batch has more groups, whatever its starts and lengths, if all are valid. */
TQ_SHARED int64_t tq_most_groups(TQ_ARGUMENTS(tq_batch) batch, int size) {
    return tq_groups_before(batch->tokens, batch->requests, batch->group, size,
                            tq_counts_groups_by_token(batch, size));
}

typedef struct tq_group {
    int request;
    int index; /* never negative; the slot is empty unless it is below tq_count_groups */
} tq_group;

TQ_SHARED tq_group tq_group_in_slot(TQ_ARGUMENTS(tq_batch) batch, int size, int64_t slot) {
    const bool by_token = tq_counts_groups_by_token(batch, size);
    tq_group found = {0, TQ_NO_LENGTH};
    for (int low = 0, high = batch->requests; low < high;) {
        const int middle = low + (high - low) / 2;
        const int64_t first =
            tq_groups_before(tq_start_of(batch, middle), middle, batch->group, size, by_token);
        if (first <= slot) {
            found.request = middle;
            found.index = tq_clamp_position(slot - first, TQ_NO_LENGTH);
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return found;
}

/* ---- Stretches: up to a page of one KV head's tokens that lie together ---- */

enum { TQ_IN_SEALED, TQ_IN_WINDOW, TQ_IN_SINKS };

/* Positions of one kind, whose pages start at `origin`, cut at every multiple of `piece` from
 * there.
 */
typedef struct tq_gpu_leg {
    tq_interval positions;
    int origin;
    int piece;
} tq_gpu_leg;

/* What a group of rows attends to. */
typedef struct tq_walk {
    tq_gpu_leg sealed;
    tq_gpu_leg window;
    tq_gpu_leg sinks;
} tq_walk;

typedef struct tq_place {
    int kind;
    int position;       /* of the page's first row */
    tq_interval tokens; /* counted from there */
} tq_place;

/* Window blocks start at multiples of TQ_PAGE, and a table's pages after the sinks. */
TQ_SHARED int tq_window_origin(TQ_ARGUMENTS(tq_batch) batch, tq_sequence sequence) {
    return tq_is_in_pools(batch) ? 0 : sequence.tiled.begin;
}

/* An exact token has several times the bytes of a sealed one, so exact pages can be cut into pieces
 * of `piece` tokens, which divides TQ_PAGE. */
TQ_SHARED tq_walk tq_plan_walk(TQ_ARGUMENTS(tq_batch) batch, tq_sequence sequence, tq_interval rows,
                               int piece) {
    const int first = rows.begin / batch->group;
    const int last = (rows.end - 1) / batch->group;
    const tq_interval reach = {tq_reach_in(batch, sequence.position, first).begin,
                               tq_reach_in(batch, sequence.position, last).end};
    const int64_t since = sequence.position + first - sequence.first_seal;
    const int newly = tq_clamp_position(since < 0 ? 0 : since / TQ_PAGE + 1,
                                        sequence.due.end - sequence.due.begin);
    const int edge = tq_clamp_position(
        sequence.tiled.begin + (int64_t)(sequence.due.begin + newly) * TQ_PAGE, sequence.tiled.end);
    const tq_interval sealed = {sequence.tiled.begin, edge};
    const tq_interval window = {edge, sequence.tiled.end};
    const tq_walk walk = {{tq_overlap(sealed, reach), sequence.tiled.begin, TQ_PAGE},
                          {tq_overlap(window, reach), tq_window_origin(batch, sequence), piece},
                          {tq_overlap(sequence.sinks, reach), sequence.sinks.begin, piece}};
    return walk;
}

TQ_SHARED int tq_leg_length(tq_gpu_leg leg) {
    if (leg.positions.begin == leg.positions.end) return 0;
    return (leg.positions.end - 1 - leg.origin) / leg.piece -
           (leg.positions.begin - leg.origin) / leg.piece + 1;
}

TQ_SHARED int tq_walk_length(tq_walk walk) {
    return tq_leg_length(walk.sealed) + tq_leg_length(walk.window) + tq_leg_length(walk.sinks);
}

TQ_SHARED tq_place tq_place_on_leg(tq_gpu_leg leg, int kind, int index) {
    const int token = ((leg.positions.begin - leg.origin) / leg.piece + index) * leg.piece;
    const int position = leg.origin + (token & -TQ_PAGE);
    const tq_interval piece = {token & (TQ_PAGE - 1), (token & (TQ_PAGE - 1)) + leg.piece};
    const tq_place place = {kind, position,
                            tq_overlap(piece, tq_tokens_within(leg.positions, position, TQ_PAGE))};
    return place;
}

/* `index` is below tq_walk_length. */
TQ_SHARED tq_place tq_place_on_walk(tq_walk walk, int index) {
    if (index < tq_leg_length(walk.sealed))
        return tq_place_on_leg(walk.sealed, TQ_IN_SEALED, index);
    index -= tq_leg_length(walk.sealed);
    if (index < tq_leg_length(walk.window))
        return tq_place_on_leg(walk.window, TQ_IN_WINDOW, index);
    return tq_place_on_leg(walk.sinks, TQ_IN_SINKS, index - tq_leg_length(walk.window));
}

/* Where a position is held exact, with the tokens that follow it there. */
TQ_SHARED tq_place tq_exact_place(TQ_ARGUMENTS(tq_batch) batch, tq_sequence sequence,
                                  int position) {
    const bool is_sink = position < sequence.sinks.end;
    const int origin = is_sink ? sequence.sinks.begin : tq_window_origin(batch, sequence);
    const int token = (position - origin) & (TQ_PAGE - 1);
    const tq_place place = {
        is_sink ? TQ_IN_SINKS : TQ_IN_WINDOW, position - token, {token, TQ_PAGE}};
    return place;
}

/* The memory of a place. A side is float rows, or tiles if its format is quantized; either way its
 * `data` is that of the page's first row. */
typedef struct tq_stretch {
    tq_token_rows keys;
    tq_token_rows values; /* `data` is null if the tokens are hidden, and after a fault */
    TQ_POINTER(const uint16_t) balance;
    /* 0, TQ_FAULT_PAGE, which counts only if a query sees a token, or TQ_FAULT_BLOCK, which is
     * reported with the request and `entry`. */
    int fault;
    int entry;
} tq_stretch;

/* For a page whose sides have room for `tokens` rows, if they are floats. */
TQ_SHARED tq_stretch tq_view_tiled_page(tq_kernel_page page, int key_dim, int value_dim,
                                        int tokens) {
    tq_stretch stretch = {{0, 0, page.key_format}, {0, 0, page.value_format}, page.balance, 0, 0};
    if (page.data == 0) return stretch;
    if (!tq_is_tileable(page.key_format) || !tq_is_tileable(page.value_format)) {
        stretch.fault = TQ_FAULT_PAGE;
        return stretch;
    }
    stretch.keys.stride = tq_bytes_per_row(page.key_format, key_dim);
    stretch.values.stride = tq_bytes_per_row(page.value_format, value_dim);
    stretch.values.data = page.data;
    stretch.keys.data = page.data + (tq_is_quantized(page.value_format)
                                         ? tq_tiled_side_bytes(page.value_format, value_dim)
                                         : tokens * stretch.values.stride);
    return stretch;
}

TQ_SHARED tq_stretch tq_stretch_in_pools(TQ_ARGUMENTS(tq_batch) batch, int request, int head,
                                         tq_place place) {
    const tq_paged_rule rule = TQ_COPY(tq_paged_rule, batch->pools.rule);
    const tq_kernel_pool pool = place.kind == TQ_IN_WINDOW
                                    ? TQ_COPY(tq_kernel_pool, batch->pools.window)
                                    : TQ_COPY(tq_kernel_pool, batch->pools.pages);
    const int entry = place.kind == TQ_IN_SEALED
                          ? tq_page_entry(rule, (place.position - rule.sink_tokens) / TQ_PAGE)
                          : place.position / TQ_PAGE;
    const int64_t row = (int64_t)request * pool.table_stride;
    const int block = TQ_ENTRY(int32_t, pool.table, row + entry);
    const int tokens = place.kind == TQ_IN_SINKS ? rule.sink_tokens : TQ_PAGE;
    const int format = batch->pools.window_format;
    tq_paged_head own = {
        (int64_t)head *
            tq_lay_out_exact(format, batch->key_dim, batch->value_dim, tokens).head_bytes,
        format, format};
    if (place.kind == TQ_IN_SEALED) own = TQ_ENTRY(tq_paged_head, batch->pools.heads, head);

    const bool in_pool = block >= 0 && block < pool.blocks;
    const tq_kernel_page page = {
        in_pool ? pool.data + (block * pool.block_stride + own.offset) : 0,
        (TQ_POINTER(const uint16_t))((TQ_POINTER(const uint8_t))batch->pools.balances +
                                     (int64_t)head * batch->key_dim * 2),
        (uint8_t)own.key_format,
        (uint8_t)own.value_format,
        {0}};
    tq_stretch stretch = tq_view_tiled_page(page, batch->key_dim, batch->value_dim, tokens);
    stretch.fault = in_pool ? 0 : TQ_FAULT_BLOCK;
    stretch.entry = entry;
    return stretch;
}

TQ_SHARED tq_token_rows tq_rows_of_head(tq_kernel_rows rows, int head, int first) {
    const tq_token_rows own = {rows.data + (head * rows.head_stride + first * rows.row_stride),
                               (int)rows.row_stride, rows.format};
    return own;
}

TQ_SHARED tq_stretch tq_stretch_at(TQ_ARGUMENTS(tq_batch) batch, tq_sequence sequence, int request,
                                   int head, tq_place place) {
    if (tq_is_in_pools(batch)) return tq_stretch_in_pools(batch, request, head, place);
    if (place.kind == TQ_IN_SINKS) {
        const int first = place.position - sequence.sinks.begin;
        const tq_stretch sinks = {tq_rows_of_head(sequence.sink_keys, head, first),
                                  tq_rows_of_head(sequence.sink_values, head, first), 0, 0, 0};
        return sinks;
    }
    const int index = (place.position - sequence.tiled.begin) / TQ_PAGE;
    const bool is_cooling = place.kind == TQ_IN_WINDOW && tq_contains(sequence.due, index);
    const int64_t row = is_cooling ? index - sequence.due.begin : index;
    return tq_view_tiled_page(TQ_ENTRY(tq_kernel_page,
                                       is_cooling ? sequence.cooling : sequence.pages,
                                       row * batch->kv_heads + head),
                              batch->key_dim, batch->value_dim, TQ_PAGE);
}

#endif
