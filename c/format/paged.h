/* Where a sequence's tokens lie in an engine's two pools of blocks, and when its pages are due.
 *
 *   window table   | 0..127 | 128..255 | 256..383 | 384..511 | ...     exact, by position
 *   page table     | sinks  |    -     |    -     |  page 0  | ...     with the default options
 *
 * Page p is the TQ_PAGE tokens from sink_tokens + p * TQ_PAGE on. It goes to the entry of the token
 * that makes it due, so no block changes once all its own tokens have come. */
#ifndef TQ_FORMAT_PAGED_H
#define TQ_FORMAT_PAGED_H

#include "format/tiles.h"
#include "format/visibility.h"

typedef struct tq_paged_rule {
    int32_t sink_tokens;    /* at most TQ_PAGE */
    int32_t hot_window;     /* a multiple of TQ_PAGE */
    int32_t sliding_window; /* 0: none */
} tq_paged_rule;

/* How one head is stored in a block of the page pool. */
typedef struct tq_paged_head {
    int64_t offset;
    int32_t key_format;
    int32_t value_format;
} tq_paged_head;

/* In a sequence of this length, so many pages are sealed. The query at position i therefore sees
 * the first tq_pages_due(rule, i) sealed, and later tokens in the window. */
TQ_SHARED int tq_pages_due(tq_paged_rule rule, int length) {
    const int64_t cooled = (int64_t)length - rule.hot_window - rule.sink_tokens;
    return cooled > 0 ? (int)(cooled / TQ_PAGE) : 0;
}

TQ_SHARED int tq_page_position(tq_paged_rule rule, int page) {
    return rule.sink_tokens + page * TQ_PAGE;
}

TQ_SHARED int tq_page_entry(tq_paged_rule rule, int page) {
    return page + (rule.sink_tokens + rule.hot_window + TQ_PAGE - 1) / TQ_PAGE;
}

/* A query reads only the window blocks of this many tokens, of which it is the last. */
TQ_SHARED int tq_window_tokens(tq_paged_rule rule) {
    return rule.hot_window + rule.sink_tokens % TQ_PAGE + 1;
}

/* Under a short sliding window no query sees a sealed page, so none is made. */
TQ_SHARED bool tq_seals_pages(tq_paged_rule rule) {
    return rule.sliding_window == 0 || rule.sliding_window > rule.hot_window;
}

/* Exact rows lie in a block as in a page of floats: for each head, `tokens` values and then as many
 * keys. `tokens` is sink_tokens in the sinks' block, and TQ_PAGE in the window's. */
typedef struct tq_exact_layout {
    int value_bytes; /* of a row */
    int key_bytes;
    int keys_at; /* in a head */
    int head_bytes;
} tq_exact_layout;

TQ_SHARED tq_exact_layout tq_lay_out_exact(int format, int key_dim, int value_dim, int tokens) {
    tq_exact_layout at;
    at.value_bytes = tq_bytes_per_row(format, value_dim);
    at.key_bytes = tq_bytes_per_row(format, key_dim);
    at.keys_at = tokens * at.value_bytes;
    at.head_bytes = at.keys_at + tokens * at.key_bytes;
    return at;
}

/* Whether a request's numbers may be followed: its tokens are `first` to `end` of the batch's, and
 * the last of its sequence's `length`. One with no tokens is skipped before this is asked. */
TQ_SHARED bool tq_is_valid_request(int first, int end, int length, int64_t batch_tokens,
                                   int64_t table_width) {
    return first >= 0 && first < end && end <= batch_tokens && length >= end - first &&
           (length - 1) / TQ_PAGE < table_width;
}

/* The rows of a batch that its requests bring, from the first and the last of its starts. The
 * others are padding, whose output is zero. */
TQ_SHARED tq_interval tq_rows_of_requests(int first, int end, int batch_tokens) {
    const tq_interval rows = {tq_clamp_position(first, batch_tokens),
                              tq_clamp_position(end, batch_tokens)};
    return rows;
}

#endif
