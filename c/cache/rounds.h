/* A round takes some pages' worth of one step, or of the steps of many caches, as one tq_batch.
 *
 * The books are kept first, and the exact pages that get sealed are set aside. One attention then
 * serves all the round's queries, each on the pages that were sealed before it. With a profile, one
 * operation each also stores and seals for all of it. The guard has to see a page's rows to know
 * its size, so without one those two happen along with the books. */
#ifndef TQ_CACHE_ROUNDS_H
#define TQ_CACHE_ROUNDS_H

#include "cache/step.h"

bool tq_can_share_rounds(const tq_step *a, const tq_step *b);

/* Advances each of the steps, none of which is done. After a failure, `culprit` is the index of the
 * one that caused it, or -1 if that is not known. */
tq_status tq_take_round(tq_step *const *steps, int32_t count, int32_t *culprit, tq_error *error);

#endif
