/* The calls that fuzz_calls chooses among. */
#ifndef TQ_FUZZ_CALLS_H
#define TQ_FUZZ_CALLS_H

#include "input.h"
#include "ledger.h"

enum { CACHES = 3 };

typedef struct session {
    input in;
    ledger accounts;
    tq_context *context;
    tq_context *scalar;
    tq_cache *caches[CACHES];
    int64_t query_heads[CACHES];
} session;

void call_codec(session *state);
void call_dot(session *state);
void call_attend(session *state);
void call_merge(session *state);
void call_cache(session *state);
void call_tiling(session *state);
void call_migration(session *state);
void call_paged(session *state);

tq_mask take_mask(input *in, int64_t heads, int64_t queries, int64_t tokens);
tq_tiled_segment take_tiled_segment(input *in, const tq_attention_args *of, int64_t position);

#endif
