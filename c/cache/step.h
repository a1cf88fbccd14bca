/* One cache's step: its checks, and its books. Tokens are taken in up to one edge at a time, where
 * a run ends or a page is due. Every way of cutting a sequence into steps therefore seals the same
 * pages with the same query sums. */
#ifndef TQ_CACHE_STEP_H
#define TQ_CACHE_STEP_H

#include "cache/edit.h"

typedef enum tq_step_kind { TQ_STEP_WHOLE, TQ_STEP_STORE, TQ_STEP_ATTEND } tq_step_kind;

typedef struct tq_step {
    tq_edit edit;
    tq_step_kind kind;
    tq_step_args args; /* checked, except for what this kind ignores */
    int64_t done;      /* tokens */
} tq_step;

/* Checks everything and, like tq_edit_begin, acquires nothing. */
tq_status tq_step_begin(tq_step *step, tq_cache *cache, tq_step_kind kind, const tq_step_args *args,
                        const tq_launch *launch, tq_error *error);
/* Asks the caller's should_stop, if the step is under way. */
tq_status tq_step_poll(const tq_step *step, tq_error *error);

/* How many of the tokens that are left come before the next edge. */
int64_t tq_step_tokens_to_edge(const tq_step *step);
/* Makes room for those and counts them, but not as done. The second also stores them. */
tq_status tq_step_reserve(tq_step *step, int64_t count, tq_error *error);
tq_status tq_step_store(tq_step *step, int64_t count, tq_error *error);
/* As tq_explain_bad_value. */
bool tq_step_explain(const tq_step *step, int64_t first, int64_t count, tq_error *error);
/* Follows the attention of the tokens that are done. After the last, the edit is ready to end. */
tq_status tq_step_settle(tq_step *step, tq_error *error);

static inline bool tq_step_is_done(const tq_step *step) { return step->done == step->args.count; }

#endif
