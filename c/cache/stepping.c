/* The calls that step caches. Each takes rounds until its steps are done. */
#include <stdlib.h>

#include "cache/rounds.h"

static tq_status step_one(tq_cache *cache, tq_step_kind kind, const tq_step_args *args,
                          const tq_launch *launch, tq_error *error) {
    tq_step step;
    TQ_TRY(tq_step_begin(&step, cache, kind, args, launch, error));
    tq_status status = TQ_OK;
    while (status == TQ_OK && !tq_step_is_done(&step)) {
        status = tq_step_poll(&step, error);
        if (status == TQ_OK) status = tq_take_round(&(tq_step *){&step}, 1, &(int32_t){0}, error);
    }
    return tq_edit_end(&step.edit, status);
}

tq_status tq_cache_step(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                        tq_error *error) {
    return step_one(cache, TQ_STEP_WHOLE, args, launch, error);
}

tq_status tq_cache_append(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                          tq_error *error) {
    return step_one(cache, TQ_STEP_STORE, args, launch, error);
}

tq_status tq_cache_attend(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                          tq_error *error) {
    return step_one(cache, TQ_STEP_ATTEND, args, launch, error);
}

typedef struct batch {
    tq_context *context;
    tq_step *steps;
    tq_step **together; /* room for the steps of one round */
    int32_t count;
} batch;

static tq_status name_cache(tq_status status, int64_t index, const tq_error *cause,
                            tq_error *error) {
    return TQ_FAIL(error, status, "caches[%lld]: %.470s", (long long)index, cause->message);
}

static int by_cache(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t)(*(tq_step *const *)left)->edit.cache;
    const uintptr_t b = (uintptr_t)(*(tq_step *const *)right)->edit.cache;
    return (a > b) - (a < b);
}

static tq_status check_distinct(const batch *all, tq_error *error) {
    tq_step **sorted = all->together;
    for (int32_t i = 0; i < all->count; i++) sorted[i] = &all->steps[i];
    qsort((void *)sorted, (size_t)all->count, sizeof(tq_step *), by_cache);
    for (int32_t i = 1; i < all->count; i++) {
        if (sorted[i]->edit.cache != sorted[i - 1]->edit.cache) continue;
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "caches holds the same cache twice");
    }
    return TQ_OK;
}

static tq_status begin_all(batch *all, tq_cache *const *caches, const tq_step_args *args,
                           const tq_launch *launch, tq_error *error) {
    for (int32_t i = 0; i < all->count; i++) {
        /* The array has the stride of the caller's header, which may be of another release. */
        const void *own_args = (const char *)args + (size_t)i * args->size;
        tq_error cause;
        const tq_status status =
            tq_step_begin(&all->steps[i], caches[i], TQ_STEP_WHOLE, own_args, launch, &cause);
        if (status != TQ_OK) return name_cache(status, i, &cause, error);
        if (caches[i]->context != all->context) {
            return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                           "caches[%d] has another context than caches[0]", (int)i);
        }
    }
    return check_distinct(all, error);
}

/* A round of one step, and of the later ones that can share it. */
static tq_status run_together(batch *all, int32_t first, tq_error *error) {
    int32_t count = 0;
    for (tq_step *step = &all->steps[first]; step < all->steps + all->count; step++) {
        if (!tq_step_is_done(step) && tq_can_share_rounds(&all->steps[first], step)) {
            all->together[count++] = step;
        }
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
    return name_cache(status, all->together[culprit] - all->steps, &cause, error);
}

static tq_status run_all(batch *all, tq_error *error) {
    tq_status status = TQ_OK;
    for (int32_t i = 0; i < all->count; i++) {
        while (status == TQ_OK && !tq_step_is_done(&all->steps[i])) {
            status = run_together(all, i, error);
        }
    }
    for (int32_t i = 0; i < all->count; i++) tq_edit_end(&all->steps[i].edit, status);
    return status;
}

tq_status tq_cache_step_batch(tq_cache *const *caches, const tq_step_args *args, int64_t count,
                              const tq_launch *launch, tq_error *error) {
    TQ_TRY(tq_check_range(count, 0, INT32_MAX, "count", error));
    if (count == 0) return TQ_OK;
    TQ_TRY(tq_check_pointer((const void *)caches, "caches", error));
    TQ_TRY(tq_check_pointer(caches[0], "caches[0]", error));
    TQ_TRY(tq_check_pointer(args, "args", error));

    const int64_t bytes = count * (int64_t)(sizeof(tq_step) + sizeof(tq_step *));
    void *steps = NULL;
    TQ_TRY(tq_host_allocate(caches[0]->context, bytes, &steps, error));
    batch all = {caches[0]->context, steps, (tq_step **)((tq_step *)steps + count), (int32_t)count};
    tq_status status = begin_all(&all, caches, args, launch, error);
    if (status == TQ_OK) status = run_all(&all, error);
    tq_host_free(all.context, steps, bytes);
    return status;
}
