/* When a page is due. Page p is the TQ_PAGE tokens from sink_tokens + p * TQ_PAGE on. */
#ifndef TQ_FORMAT_SCHEDULE_H
#define TQ_FORMAT_SCHEDULE_H

#include "format/tiles.h"

typedef struct tq_schedule {
    int32_t sink_tokens;
    int32_t hot_window;
    int32_t min_tokens;
} tq_schedule;

TQ_SHARED int64_t tq_page_position(tq_schedule schedule, int64_t page) {
    return schedule.sink_tokens + page * TQ_PAGE;
}

/* The length of the shortest sequence in which the page is sealed. */
TQ_SHARED int64_t tq_due_length(tq_schedule schedule, int64_t page) {
    return tq_max(tq_page_position(schedule, page + 1) + schedule.hot_window,
                  (int64_t)schedule.min_tokens);
}

/* In a sequence of this length, so many pages are sealed. The query at position i therefore sees
 * the first tq_pages_due(schedule, i) sealed, and later tokens exact. */
TQ_SHARED int tq_pages_due(tq_schedule schedule, int64_t length) {
    if (length < tq_due_length(schedule, 0)) return 0;
    return (int)((length - schedule.hot_window - schedule.sink_tokens) / TQ_PAGE);
}

#endif
