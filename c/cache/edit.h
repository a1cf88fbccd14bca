/* A change to a cache that happens whole or not at all.
 *
 * An edit works on a copy of the cache's state, and writes nothing that the cache can see: new
 * tokens go past its length, and new sums to its idle half. The copy borrows the list of runs
 * until it has to change it, which a decode step does twice in 128 tokens. */
#ifndef TQ_CACHE_EDIT_H
#define TQ_CACHE_EDIT_H

#include "cache/cache.h"

typedef struct tq_edit {
    tq_cache *cache;
    const tq_cache_setup *setup;
    const tq_cache_options *options;
    tq_context *context;
    tq_launch launch;
    tq_cache_state next;
    bool owns_list;

    tq_stream_order order; /* of the buffers that end with the edit */
    tq_buffer scratch;     /* attention's, if the cache's own is too small */
    bool keeps_scratch;
    tq_buffer sequences; /* a round's, in a GPU's memory */
} tq_edit;

/* Acquires nothing, so an edit that fails its checks need not be ended. */
tq_status tq_edit_begin(tq_edit *edit, tq_cache *cache, const tq_launch *launch, tq_error *error);
/* Call before changing next.list. */
tq_status tq_edit_own_list(tq_edit *edit, tq_error *error);
/* Call before attention, and last before an end that applies. */
tq_status tq_edit_publish(tq_edit *edit, tq_error *error);
/* Refuses a state that has grown past max_bytes. */
tq_status tq_edit_check_size(const tq_edit *edit, tq_error *error);
/* Applies the edit if `status` is TQ_OK, discards it otherwise, and returns `status`. */
tq_status tq_edit_end(tq_edit *edit, tq_status status);

/* Copies within back-end memory, in the order of the edit's stream. */
tq_status tq_edit_copy(const tq_edit *edit, void *to, const void *from, int64_t bytes,
                       tq_error *error);
/* The edit's launch, with this much scratch for attention. */
tq_status tq_edit_find_scratch(tq_edit *edit, int64_t bytes, tq_launch *launch, tq_error *error);
/* Starts the window at another page, and so lets go of a cut one. The edit owns its list. */
void tq_edit_move_window(tq_edit *edit, int64_t start);

/* How many of `count` tokens from `position` on fit before an edge: where a run ends or a page is
 * due. */
int64_t tq_edit_tokens_to_edge(const tq_edit *edit, int64_t position, int64_t count);
/* Runs the transfers in `work`, and learns from the queries of the tokens from `position` on. */
tq_status tq_edit_take_in(tq_edit *edit, tq_append_args *work, int64_t position, tq_error *error);
/* Seals the window's first page. With `only_allocates`, which needs a profile and no cut page, the
 * caller has to fill it. */
tq_status tq_edit_seal_oldest(tq_edit *edit, bool only_allocates, tq_error *error);
/* Frees what is out of reach and seals what has cooled, not counting drafts. */
tq_status tq_edit_settle(tq_edit *edit, tq_error *error);

#endif
