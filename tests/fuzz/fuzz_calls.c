/* Sequences of calls, with arbitrary shapes, strides and block bytes. */
#include "calls.h"

enum { MOST_CALLS = 12 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
#ifdef ONLY_BATCHES
    static void (*const calls[])(session *) = {call_paged, call_attend, call_paged};
#else
    static void (*const calls[])(session *) = {call_attend, call_cache, call_codec,    call_cache,
                                               call_dot,    call_cache, call_merge,    call_attend,
                                               call_tiling, call_paged, call_migration};
#endif
    static const tq_context_options scalar = {
        .size = sizeof scalar, .backend = "scalar", .threads = 1};
    session state = {.in = {data, size}, .accounts = {.largest_grant = 32 << 20}};
    state.context = take_context(&state.in, ledger_allocator(&state.accounts));
    REQUIRE(tq_context_create(&scalar, &state.scalar, NULL) == TQ_OK);
    for (int i = 0; i < MOST_CALLS && state.in.left; i++) {
        calls[take_bytes(&state.in, 1) % COUNT_OF(calls)](&state);
        workspace_clear(&state.in.memory);
    }
    for (int i = 0; i < CACHES; i++) tq_cache_destroy(state.caches[i]);
    tq_context_destroy(state.scalar);
    tq_context_destroy(state.context);
    REQUIRE(state.accounts.bytes == 0);
    return 0;
}
