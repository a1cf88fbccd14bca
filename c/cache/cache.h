/* A cache's insides. It only keeps books: memory and arithmetic belong to the back end.
 *
 *   0          first_held         window_start       length - drafted     length
 *   |  freed   |   sealed pages   |   exact pages    |      drafts        |
 *
 * The sink tokens, which come first, stay exact until a sliding window frees them. */
#ifndef TQ_CACHE_CACHE_H
#define TQ_CACHE_CACHE_H

#include "cache/list.h"

/* What a call may change. */
typedef struct tq_cache_state {
    int64_t length;
    int64_t drafted;
    int64_t first_held;   /* the start of the first run in `list` */
    int64_t window_start; /* the start of a page, at or after first_held */
    int64_t kept_rows;    /* the window's first rows that came from list.cut_page */
    tq_run_list list;

    int64_t observed; /* the queries in each sum */
    int live_sums;    /* which half of the cache's query_sums counts */

    /* What a commit learns from: float32 [drafted][draft_heads][key_dim]. */
    tq_buffer draft_queries;
    int64_t draft_heads;
} tq_cache_state;

struct tq_cache {
    tq_context *context;
    tq_cache_setup *setup;
    tq_cache_state state;
    tq_buffer query_sums; /* two of [kv_heads][key_dim], so that a failed call spoils neither */
    tq_buffer scratch;    /* kept between calls on a GPU alone, where allocating is slow */
};

typedef struct tq_cache_size {
    int64_t bytes;
    int64_t shared_bytes;
} tq_cache_size;

/* What the cache would hold in this state. */
tq_cache_size tq_size_of(const tq_cache *cache, const tq_cache_state *state);

/* Tells a kernel where the tokens of a published state lie. No page is due. */
void tq_describe_tokens(const tq_cache_options *options, const tq_cache_state *state,
                        tq_sequence *sequence);

/* Checks the cache and the launch of a public call. */
tq_status tq_import_cache_call(const tq_cache *cache, tq_launch *to, const tq_launch *from,
                               tq_error *error);
/* Waits for the device, and reports what earlier calls left in the launch's fault word. */
tq_status tq_check_fault(tq_context *context, const tq_launch *launch, tq_error *error);
/* Sets one half of the query sums to zero. */
tq_status tq_clear_sums(const tq_cache *cache, int half, void *stream, tq_error *error);

/* NULL with a profile. */
static inline float *tq_cache_sums(const tq_cache *cache, int half) {
    if (!cache->query_sums.data) return NULL;
    return (float *)(void *)(cache->query_sums.data + half * (cache->query_sums.bytes / 2));
}

/* Where in the list the run of a position stands, or would stand. */
static inline int64_t tq_list_index(const tq_cache_options *options, const tq_cache_state *state,
                                    int64_t position) {
    return tq_run_index(options, position) - tq_run_index(options, state->first_held);
}

/* NULL if no run has been made for the position, which must not have been freed. */
static inline tq_run *tq_run_at(const tq_cache_options *options, const tq_cache_state *state,
                                int64_t position) {
    const int64_t index = tq_list_index(options, state, position);
    return index < state->list.count ? state->list.runs[index] : NULL;
}

/* The run that ends at `start`, or NULL if none is held. */
static inline tq_run *tq_run_before(const tq_cache_options *options, const tq_cache_state *state,
                                    int64_t start) {
    return start > state->first_held ? tq_run_at(options, state, start - 1) : NULL;
}

/* Whether a head has a balance that it does not share with the run before, which may be NULL. */
static inline bool tq_has_own_balance(const tq_run *run, const tq_run *previous, int64_t head) {
    const tq_balance *balance = run->heads[head].balance;
    return balance && (!previous || previous->heads[head].balance != balance);
}

static inline bool tq_is_sealed(const tq_cache_options *options, const tq_cache_state *state,
                                int64_t position) {
    return position >= options->sink_tokens && position < state->window_start;
}

/* The tokens in the run that starts at `start`. */
static inline int64_t tq_tokens_from(const tq_cache_options *options, const tq_cache_state *state,
                                     int64_t start) {
    return tq_min(tq_run_end(options, start), state->length) - start;
}

#endif
