/* Steps on a GPU that serves a tq_batch. A round takes many pieces of one step, or of the steps
 * of many caches, in a fixed number of launches.
 *
 * The pieces are walked first, and the exact pages that they seal are kept aside. One attention
 * then serves all the round's queries, each on the pages that were sealed before it. With a
 * profile the walk only keeps books, and one launch each stores and seals for all of it. */
#ifndef TQ_CACHE_ROUNDS_H
#define TQ_CACHE_ROUNDS_H

#include "cache/step.h"

bool tq_takes_rounds(const tq_step *step);
/* For two steps that take rounds. */
bool tq_can_share_rounds(const tq_step *a, const tq_step *b);

/* Advances each of the steps, none of which is done. After a failure, `culprit` is the index of the
 * one that caused it, or -1 if that is not known. */
tq_status tq_take_round(tq_step *const *steps, int32_t count, int32_t *culprit, tq_error *error);

#endif
