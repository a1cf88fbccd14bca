/* How keys are stored when there is no profile: what to expect of the queries, which balance to
 * take, and how wide the keys have to be. docs/cache.md explains the method. On a GPU it waits for
 * the device, since the choice sets the page's size. */
#ifndef TQ_API_GUARD_H
#define TQ_API_GUARD_H

#include "api/buffer.h"

/* With fewer queries in each sum, the guard guesses at them. */
#define TQ_ENOUGH_QUERIES 128

/* Judges one page of every head. Fill in the first fields, and leave the others zero. */
typedef struct tq_guard {
    tq_context *context;
    const tq_launch *launch;
    const tq_stream_order *order; /* for memory of its own; may be NULL */
    int64_t kv_heads;
    int dim;
    tq_rows keys;            /* in back-end memory, as is the next */
    const float *query_sums; /* not read if none was observed */
    int64_t observed;
    float scale;
    tq_rope rope;
    int narrowest; /* format */
    float max_logit_error;
    void *room; /* optional, on a CPU: 4 * dim doubles, so that nothing is allocated */

    /* Room for one head, in ordinary memory. Callers use the first, for a balance or for means. */
    uint16_t *halves;
    double *raw;
    double *centred;
    double *queries;
    const double *key_sums; /* NULL, or what stands for the keys */
    int64_t bytes;          /* of the allocation at `raw` */
} tq_guard;

typedef struct tq_verdict {
    int format; /* if the keys are to stay exact, their own */
    float logit_error;
    bool keeps_balance; /* if not, the fresh one is in `halves` */
} tq_verdict;

/* Close it whatever the status, which that returns. */
tq_status tq_guard_open(tq_guard *guard, tq_error *error);
tq_status tq_guard_close(const tq_guard *guard, tq_status status);

/* `balance` is that of the head's page before, or NULL. */
tq_verdict tq_guard_new_page(const tq_guard *guard, int64_t head, const uint16_t *balance);
/* The error of a logit if the keys go into a page that has this format and balance, and the means
 * that are in `halves`. */
float tq_guard_refill(const tq_guard *guard, int64_t head, int format, const uint16_t *balance);

#endif
