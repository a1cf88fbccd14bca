/* A cache's runs in order, and the table through which attention finds them. */
#ifndef TQ_CACHE_LIST_H
#define TQ_CACHE_LIST_H

#include "cache/runs.h"

/* All zeros is an empty list. */
typedef struct tq_run_list {
    tq_run **runs;
    int64_t count;
    int64_t capacity;
    /* The sealed page that a truncation cut, while its decoded rows are the window's first. */
    tq_run *cut_page;

    tq_buffer table; /* a tq_page for each run and head */
    bool table_is_stale;
} tq_run_list;

/* `copy` holds the same runs, and has no table yet. */
tq_status tq_list_clone(const tq_cache_setup *setup, const tq_run_list *list, tq_run_list *copy,
                        tq_error *error);
void tq_list_release(const tq_cache_setup *setup, tq_run_list *list);

/* These take over the caller's hold on the run, even if they fail. */
tq_status tq_list_push(const tq_cache_setup *setup, tq_run_list *list, tq_run *run,
                       tq_error *error);
void tq_list_replace(const tq_cache_setup *setup, tq_run_list *list, int64_t index, tq_run *run);
void tq_list_set_cut_page(const tq_cache_setup *setup, tq_run_list *list, tq_run *run);

/* Drops all but `count` runs from `first` on. */
void tq_list_keep(const tq_cache_setup *setup, tq_run_list *list, int64_t first, int64_t count);
/* Brings the table up to date. The list then takes tq_list_bytes, whatever its history. */
tq_status tq_list_publish(const tq_cache_setup *setup, tq_run_list *list, void *stream,
                          tq_error *error);
int64_t tq_list_bytes(const tq_cache_options *options, int64_t count);

/* The entries of a published list's runs from `index` on, in back-end memory. */
const tq_kernel_page *tq_list_table(const tq_cache_options *options, const tq_run_list *list,
                                    int64_t index);

#endif
