/* Where a sequence's tokens lie in an engine's two pools of blocks.
 *
 *   window table   | 0..127 | 128..255 | 256..383 | 384..511 | ...     exact, by position
 *   page table     | sinks  |    -     |    -     |  page 0  | ...     with the default options
 *
 * A page goes to the entry of the token that makes it due, so no block changes once all its own
 * tokens have come. The schedule has at most TQ_PAGE sink tokens, a hot window of whole pages, and
 * no min_tokens. Exact rows lie in a block as in pages of floats, whose sides in the sinks' block
 * have room for the sink tokens alone. */
#ifndef TQ_FORMAT_PAGED_H
#define TQ_FORMAT_PAGED_H

#include "format/schedule.h"
#include "format/visibility.h"

/* How one head is stored in a block of the page pool. */
typedef struct tq_paged_head {
    int64_t offset;
    int32_t key_format;
    int32_t value_format;
} tq_paged_head;

TQ_SHARED int tq_page_entry(tq_schedule schedule, int page) {
    return page + (schedule.sink_tokens + schedule.hot_window + TQ_PAGE - 1) / TQ_PAGE;
}

/* A query reads only the window blocks of this many tokens, of which it is the last. */
TQ_SHARED int tq_window_tokens(tq_schedule schedule) {
    return schedule.hot_window + schedule.sink_tokens % TQ_PAGE + 1;
}

/* Whether a request's numbers may be followed: its tokens are `first` to `end` of the batch's, and
 * the last of its sequence's `length`. One with no tokens is skipped before this is asked. */
TQ_SHARED bool tq_is_valid_request(int first, int end, int length, int64_t batch_tokens,
                                   int64_t table_width) {
    return first >= 0 && first < end && end <= batch_tokens && length >= end - first &&
           (length - 1) / TQ_PAGE < table_width;
}

/* A request may go on from a prefix whose pages it shares, with no window. It then computes that
 * window's tokens again, from `resumed` on, and this is the length of the prefix. */
TQ_SHARED int64_t tq_shared_length(tq_schedule schedule, int resumed) {
    return resumed == 0 ? 0 : (int64_t)resumed + schedule.hot_window + TQ_PAGE;
}

/* The rows of a batch that its requests bring, from the first and the last of its starts. The
 * others are padding, whose output is zero. */
TQ_SHARED tq_interval tq_rows_of_requests(int first, int end, int batch_tokens) {
    const tq_interval rows = {tq_clamp_position(first, batch_tokens),
                              tq_clamp_position(end, batch_tokens)};
    return rows;
}

#endif
