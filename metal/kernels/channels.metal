/* The float rows that a page is sealed from, read a channel to a thread. */
#include "kernels/rows.metal"

/* One head's keys or values. From token `split` on they lie at `later`, as in a pool's next block.
 */
struct PageRows {
    uint64_t address; /* of the first of `tokens` */
    uint64_t later;
    int64_t stride;
    int format;
    int split;
    tq_interval tokens;
};

inline PageRows page_rows(constant tq_kernel_rows &rows, int head, tq_interval tokens) {
    return PageRows{row_address(rows, head, 0), 0, rows.row_stride, rows.format, TQ_PAGE, tokens};
}

inline uint64_t page_row(PageRows rows, int token) {
    return token < rows.split ? rows.address + uint64_t((token - rows.tokens.begin) * rows.stride)
                              : rows.later + uint64_t((token - rows.split) * rows.stride);
}

struct Channel {
    PageRows rows;
    int index;
};

inline float channel_value(Channel channel, int token) {
    return load_value(page_row(channel.rows, token), channel.rows.format, channel.index);
}

/* Taken in bit-reversed order, the halving tree over 128 terms joins neighbours, so one thread can
 * follow it with a partial sum a level. The sum ends in the last. */
#define TQ_TREE_LEVELS 8

inline int term_in_tree(uint step) { return int(reverse_bits(step) >> 25); }

inline void add_to_tree(thread float *pending, uint step, float term) {
    int level = 0;
    for (; (step >> level & 1) != 0; level++) term = tq_flush(pending[level] + term);
    pending[level] = term;
}
