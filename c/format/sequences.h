/* How a kernel finds its way in a tq_batch: from a request to its sequence, and from the sequence
 * to groups of query rows. */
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
    const tq_schedule schedule = TQ_COPY(tq_schedule, batch->pools.schedule);
    const int start = TQ_ENTRY(int32_t, batch->pools.starts, request);
    const int end = TQ_ENTRY(int32_t, batch->pools.starts, request + 1);
    const int length = TQ_ENTRY(int32_t, batch->pools.lengths, request);
    tq_sequence own = TQ_COPY(tq_sequence, batch->first);
    own.count = start == end ? 0 : TQ_BAD_REQUEST;
    if (!tq_is_valid_request(start, end, length, batch->tokens, batch->most_pages)) return own;
    const int resumed =
        batch->pools.resumed != 0 ? TQ_ENTRY(int32_t, batch->pools.resumed, request) : 0;
    const int64_t shared = tq_shared_length(schedule, resumed);
    if (resumed < 0 || resumed > length - (end - start) ||
        shared > (int64_t)batch->most_pages * TQ_PAGE) {
        return own;
    }

    own.keys = tq_rows_from(own.keys, start);
    own.values = tq_rows_from(own.values, start);
    own.queries = tq_rows_from(own.queries, start);
    own.output = tq_rows_from(own.output, start);
    if (own.lse != 0) own.lse = TQ_ADVANCE(float, own.lse, start);
    own.start = start;
    own.count = end - start;
    own.position = length - own.count;
    own.sinks.end = tq_min(schedule.sink_tokens, length);
    own.tiled.begin = schedule.sink_tokens;
    own.tiled.end = tq_max(schedule.sink_tokens, length);
    own.due.begin = tq_pages_due(schedule, tq_max(own.position, shared));
    own.due.end = tq_pages_due(schedule, tq_max((int64_t)length, shared));
    own.first_seal = tq_clamp_position(tq_due_length(schedule, own.due.begin), length);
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

/* The word for the bad values that one request meets. */
TQ_SHARED TQ_POINTER(tq_fault) tq_fault_of(TQ_ARGUMENTS(tq_batch) batch, int request) {
    if (batch->pools.faults == 0) return batch->fault;
    return TQ_ADVANCE(tq_fault, batch->pools.faults, request);
}

/* Under a short sliding window no query sees a sealed page, so an engine's pools get none. */
TQ_SHARED bool tq_seals_in(TQ_ARGUMENTS(tq_batch) batch) {
    return !tq_is_in_pools(batch) || batch->sliding_window == 0 ||
           batch->sliding_window > batch->pools.schedule.hot_window;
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

#endif
