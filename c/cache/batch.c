/* Stepping many caches in one call. It goes in rounds, each of which takes a piece of every step.
 */
#include <stdlib.h>

#include "cache/rounds.h"

typedef struct member {
    tq_step step;        /* first, so that it leads back to its member */
    bool shares_threads; /* in this round it gets one thread, beside others */
    tq_status status;
    tq_error error;
} member;

typedef struct batch {
    tq_context *context;
    member *members;
    tq_step **together; /* room for the steps that share a GPU's launches */
    int32_t count;
} batch;

static tq_status name_member(tq_status status, int64_t index, const tq_error *cause,
                             tq_error *error) {
    return TQ_FAIL(error, status, "caches[%lld]: %.470s", (long long)index, cause->message);
}

static int by_address(const void *left, const void *right) {
    const uintptr_t a = *(const uintptr_t *)left;
    const uintptr_t b = *(const uintptr_t *)right;
    return (a > b) - (a < b);
}

static tq_status check_distinct(const batch *all, tq_error *error) {
    const int64_t bytes = all->count * (int64_t)sizeof(uintptr_t);
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(all->context, bytes, &memory, error));
    uintptr_t *sorted = memory;
    for (int32_t i = 0; i < all->count; i++) sorted[i] = (uintptr_t)all->members[i].step.edit.cache;
    qsort(sorted, (size_t)all->count, sizeof *sorted, by_address);
    bool repeats = false;
    for (int32_t i = 1; i < all->count; i++) repeats |= sorted[i] == sorted[i - 1];
    tq_host_free(all->context, memory, bytes);
    if (!repeats) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "caches holds the same cache twice");
}

static tq_status begin_all(batch *all, tq_cache *const *caches, const tq_step_args *args,
                           const tq_launch *launch, tq_error *error) {
    for (int32_t i = 0; i < all->count; i++) {
        member *one = &all->members[i];
        /* The array has the stride of the caller's header, which may be of another release. */
        const void *own_args = (const char *)args + (size_t)i * args->size;
        one->status =
            tq_step_begin(&one->step, caches[i], TQ_STEP_WHOLE, own_args, launch, &one->error);
        if (one->status != TQ_OK) return name_member(one->status, i, &one->error, error);
        if (caches[i]->context != all->context) {
            return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                           "caches[%d] has another context than caches[0]", (int)i);
        }
        one->step.edit.launch.scratch = NULL; /* one scratch cannot serve them all at once */
    }
    return check_distinct(all, error);
}

static double piece_cost(const tq_step *step) {
    const tq_cache_state *state = &step->edit.next;
    const int64_t queries = tq_min(step->args.count - step->done, TQ_PAGE_TOKENS);
    return (double)(queries * step->args.query_heads) *
           (double)(state->length - state->first_held + queries);
}

/* A piece that is more than a thread's share of the round would keep the others waiting, so it runs
 * alone, on all the threads. Returns whether any piece shares. */
static bool plan_round(batch *all) {
    const bool capped = all->members[0].step.edit.launch.thread_count > 0;
    const int32_t threads = capped || tq_context_is_gpu(all->context) ? 1 : all->context->threads;
    double total = 0;
    for (int32_t i = 0; i < all->count; i++) total += piece_cost(&all->members[i].step);
    bool any = false;
    for (int32_t i = 0; i < all->count; i++) {
        member *one = &all->members[i];
        one->shares_threads = threads > 1 && !tq_step_is_done(&one->step) &&
                              piece_cost(&one->step) * threads <= total;
        any |= one->shares_threads;
    }
    return any;
}

static void advance_on_one_thread(void *argument, int32_t index) {
    const batch *all = argument;
    member *one = &all->members[index];
    if (!one->shares_threads) return;
    tq_launch *launch = &one->step.edit.launch;
    launch->thread_count = 1; /* an engine's parallel_for need not nest */
    one->status = tq_step_advance(&one->step, &one->error);
    launch->thread_count = 0;
}

static tq_status run_round(batch *all, tq_error *error) {
    const tq_parallel_for *parallel_for = &all->context->parallel_for;
    if (plan_round(all)) {
        parallel_for->run(parallel_for->user, advance_on_one_thread, all, all->count);
    }
    for (int32_t i = 0; i < all->count; i++) {
        member *one = &all->members[i];
        if (!one->shares_threads && !tq_step_is_done(&one->step)) {
            one->status = tq_step_advance(&one->step, &one->error);
        }
        if (one->status == TQ_OK && !tq_step_is_done(&one->step)) {
            one->status = tq_step_poll(&one->step, &one->error);
        }
        if (one->status != TQ_OK) return name_member(one->status, i, &one->error, error);
    }
    return TQ_OK;
}

static bool joins(const tq_step *step, const tq_step *first) {
    return !tq_step_is_done(step) && tq_takes_rounds(step) && tq_can_share_rounds(first, step);
}

/* A round on a GPU, of one step and of the later ones that can share its launches. */
static tq_status run_together(batch *all, int32_t first, tq_error *error) {
    int32_t count = 0;
    for (int32_t i = first; i < all->count; i++) {
        tq_step *step = &all->members[i].step;
        if (joins(step, &all->members[first].step)) all->together[count++] = step;
    }
    int32_t culprit = -1;
    tq_error cause;
    tq_status status = tq_take_round(all->together, count, &culprit, &cause);
    for (int32_t i = 0; status == TQ_OK && i < count; i++) {
        culprit = i;
        if (!tq_step_is_done(all->together[i])) status = tq_step_poll(all->together[i], &cause);
    }
    if (status == TQ_OK) return TQ_OK;
    if (culprit < 0) return TQ_FAIL(error, status, "caches: %.470s", cause.message);
    return name_member(status, (const member *)all->together[culprit] - all->members, &cause,
                       error);
}

static tq_status run_all(batch *all, tq_error *error) {
    tq_status status = TQ_OK;
    for (int32_t i = 0; i < all->count; i++) {
        while (status == TQ_OK && !tq_step_is_done(&all->members[i].step)) {
            status = tq_takes_rounds(&all->members[i].step) ? run_together(all, i, error)
                                                            : run_round(all, error);
        }
    }
    for (int32_t i = 0; i < all->count; i++) tq_edit_end(&all->members[i].step.edit, status);
    return status;
}

tq_status tq_cache_step_batch(tq_cache *const *caches, const tq_step_args *args, int64_t count,
                              const tq_launch *launch, tq_error *error) {
    TQ_TRY(tq_check_range(count, 0, INT32_MAX, "count", error));
    if (count == 0) return TQ_OK;
    TQ_TRY(tq_check_pointer((const void *)caches, "caches", error));
    TQ_TRY(tq_check_pointer(caches[0], "caches[0]", error));
    TQ_TRY(tq_check_pointer(args, "args", error));

    const int64_t bytes = count * (int64_t)(sizeof(member) + sizeof(tq_step *));
    void *members = NULL;
    TQ_TRY(tq_host_allocate(caches[0]->context, bytes, &members, error));
    batch all = {caches[0]->context, members, (tq_step **)((member *)members + count),
                 (int32_t)count};
    tq_status status = begin_all(&all, caches, args, launch, error);
    if (status == TQ_OK) status = run_all(&all, error);
    tq_host_free(all.context, members, bytes);
    return status;
}
