/* The memory of a cache's tokens. A run is the sink tokens or one page, for every KV head. Forks
 * share runs, and only a run's sole holder may write to it. */
#ifndef TQ_CACHE_RUNS_H
#define TQ_CACHE_RUNS_H

#include "layer/setup.h"

/* Shared by consecutive tiled pages of one head, in a cache that has no profile. */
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
    bool conditioned; /* of a row page */
    bool guessed;     /* the guard had seen too few queries */
} tq_stored_head;

/* The heads follow each other in `memory`. Exact pages are the same in either layout. */
typedef struct tq_run {
    atomic_llong holders;
    int32_t tokens; /* that it has room for */
    bool is_tiled;
    tq_buffer memory;
    tq_stored_head heads[];
} tq_run;

typedef struct tq_kv_rows {
    tq_mutable_rows keys;
    tq_mutable_rows values;
} tq_kv_rows;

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
int64_t tq_stored_page_bytes(const tq_cache_options *options, const tq_stored_head *head,
                             bool is_tiled);
int64_t tq_run_head_bytes(const tq_cache_options *options, const tq_run *run, int64_t head);

/* A head of a page, as the public calls take it. */
tq_tiled_page tq_tiled_page_of(const tq_cache_setup *setup, const tq_run *run, int64_t head);
tq_page tq_row_page_of(const tq_stored_head *head);
/* All heads of a tiled page, in ordinary memory that tq_free_tiled_pages gives back. */
tq_status tq_list_tiled_pages(const tq_cache_setup *setup, const tq_run *run, tq_tiled_page **pages,
                              tq_error *error);
void tq_free_tiled_pages(const tq_cache_setup *setup, tq_tiled_page *pages);

/* The rows of an exact run from `first` on. */
tq_kv_rows tq_run_rows(const tq_cache_options *options, const tq_run *run, int64_t first);
/* The rows of `tokens` tokens a head that lie in `memory` as they would in a run. */
tq_kv_rows tq_rows_in(const tq_cache_options *options, tq_buffer memory, tq_format format,
                      int64_t tokens);

static inline tq_rows tq_readable(tq_mutable_rows rows) {
    return (tq_rows){rows.data, rows.bytes, rows.format, rows.row_stride, rows.head_stride};
}

#endif
