/* The memory of a cache's tokens. A run is the sink tokens or one page, for every KV head. Forks
 * share runs, and only a run's sole holder may write to it. */
#ifndef TQ_CACHE_RUNS_H
#define TQ_CACHE_RUNS_H

#include "layer/setup.h"

/* Shared by consecutive pages of one head, in a cache that has no profile. */
typedef struct tq_balance {
    atomic_llong holders;
    tq_buffer device_copy; /* on a GPU alone */
    uint16_t factors[];
} tq_balance;

tq_status tq_balance_create(const tq_cache_setup *setup, const uint16_t *factors, void *stream,
                            tq_balance **created, tq_error *error);
/* Both accept NULL. */
tq_balance *tq_balance_hold(tq_balance *balance);
void tq_balance_release(const tq_cache_setup *setup, tq_balance *balance);

typedef struct tq_stored_head {
    char *data;
    tq_balance *balance; /* held */
    float logit_error;   /* as the guard predicted it */
    uint8_t key_format;
    uint8_t value_format;
    bool guessed; /* the guard had seen too few queries */
} tq_stored_head;

/* The heads follow each other in `memory`. */
typedef struct tq_run {
    atomic_llong holders;
    int32_t tokens; /* that it has room for */
    tq_buffer memory;
    tq_stored_head heads[];
} tq_run;

/* A run is made in two steps, between which its heads' formats may change from the window's. */
tq_status tq_run_describe(const tq_cache_setup *setup, int64_t tokens, tq_run **described,
                          tq_error *error);
tq_status tq_run_allocate(const tq_cache_setup *setup, tq_run *run, tq_error *error);
/* Both steps, for rows in the window's format. After a failure there is nothing to release. */
tq_status tq_run_create_exact(const tq_cache_setup *setup, int64_t tokens, tq_run **run,
                              tq_error *error);
/* Both accept NULL. */
tq_run *tq_run_hold(tq_run *run);
void tq_run_release(const tq_cache_setup *setup, tq_run *run);

int64_t tq_run_holders(const tq_run *run);
int64_t tq_run_header_bytes(const tq_cache_options *options);
int64_t tq_run_head_bytes(const tq_cache_options *options, const tq_run *run, int64_t head);

/* A head of a page, as the public calls take it. */
tq_page tq_page_of(const tq_cache_setup *setup, const tq_run *run, int64_t head);

/* The rows of an exact run from `first` on. */
tq_kv_rows tq_run_rows(const tq_cache_options *options, const tq_run *run, int64_t first);

#endif
