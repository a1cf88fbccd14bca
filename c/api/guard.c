#include "api/guard.h"

#include <math.h>

#include "format/energies.h"
#include "platform/float_mode.h"

/* Models put large queries in the channels of large keys. Taken to be this many times their keys,
 * a head's queries are seldom underrated. */
#define GUESS_MARGIN 1.25
#define WORTH_A_BALANCE 0.9f /* a fresh one has to lower the error to this */

static tq_status fetch(const tq_guard *guard, void *to, const void *from, int64_t bytes,
                       tq_error *error) {
    return tq_memory_copy(guard->context, to, from, bytes, TQ_COPY_FROM_BACKEND,
                          guard->launch->stream, error);
}

/* What the host gets of a GPU's keys: their sums if it can make those, or else the rows. */
static int64_t fetched_key_bytes(const tq_guard *guard) {
    if (!tq_context_is_gpu(guard->context)) return 0;
    if (guard->context->backend->sum_keys) {
        return guard->kv_heads * 2 * guard->dim * (int64_t)sizeof(double);
    }
    return guard->kv_heads * TQ_PAGE * tq_row_bytes(guard->keys.format, guard->dim);
}

/* Leaves that in `staged`, and points the guard at `room`, where it is to go. */
static tq_status stage_keys(tq_guard *guard, tq_buffer staged, void *room, tq_error *error) {
    const tq_backend *backend = guard->context->backend;
    void *device = guard->context->device;
    if (backend->sum_keys) {
        guard->key_sums = room;
        return backend->sum_keys(device, &guard->keys, guard->kv_heads, guard->dim,
                                 (void *)staged.data, guard->launch->stream, error);
    }
    const tq_format format = guard->keys.format;
    const int64_t row = tq_row_bytes(format, guard->dim);
    const tq_append_args gather = {
        .transfers = {{guard->keys,
                       {staged.data, staged.bytes, format, row, TQ_PAGE * row},
                       guard->kv_heads,
                       TQ_PAGE,
                       guard->dim,
                       TQ_INFINITY_BITS,
                       TQ_FAULT_KEY,
                       TQ_FAULT_KEY}}};
    guard->keys = (tq_rows){room, staged.bytes, format, row, TQ_PAGE * row};
    return backend->append(device, &gather, guard->launch, error);
}

static tq_status fetch_keys(tq_guard *guard, void *room, int64_t bytes, tq_error *error) {
    tq_buffer staged = {0};
    TQ_TRY(tq_buffer_reserve_in_order(guard->context, guard->order, &staged, bytes, error));
    tq_status status = stage_keys(guard, staged, room, error);
    if (status == TQ_OK) status = fetch(guard, room, staged.data, bytes, error);
    tq_buffer_release(guard->context, &staged);
    return status;
}

tq_status tq_guard_open(tq_guard *guard, tq_error *error) {
    const int dim = guard->dim;
    const bool is_gpu = tq_context_is_gpu(guard->context);
    const int64_t key_bytes = fetched_key_bytes(guard);
    const int64_t sum_bytes = is_gpu ? guard->kv_heads * dim * (int64_t)sizeof(float) : 0;
    guard->bytes = 4 * dim * (int64_t)sizeof(double) + key_bytes + sum_bytes;
    void *memory = guard->room;
    if (!memory) TQ_TRY(tq_host_allocate(guard->context, guard->bytes, &memory, error));
    guard->raw = memory;
    guard->centred = guard->raw + dim;
    guard->queries = guard->centred + dim;
    guard->halves = (void *)(guard->queries + dim);
    if (!is_gpu) return TQ_OK;

    char *room = (char *)(guard->queries + 2 * dim);
    if (guard->observed > 0) {
        TQ_TRY(fetch(guard, room + key_bytes, guard->query_sums, sum_bytes, error));
        guard->query_sums = (const void *)(room + key_bytes);
    }
    return fetch_keys(guard, room, key_bytes, error);
}

tq_status tq_guard_close(const tq_guard *guard, tq_status status) {
    if (!guard->room) tq_host_free(guard->context, guard->raw, guard->bytes);
    return status;
}

/* Fills in the energies of the head's keys, about `means` if given, and of its queries. */
static void measure(const tq_guard *guard, int64_t head, const uint16_t *means) {
    const int dim = guard->dim;
    if (guard->key_sums) {
        const double *sums = guard->key_sums + head * 2 * dim;
        tq_energies_of_sums(dim, sums, sums + dim, means, guard->raw, guard->centred);
    } else {
        tq_rows keys = guard->keys;
        keys.data = (const char *)keys.data + head * keys.head_stride;
        tq_measure_keys(&keys, dim, means, guard->raw, guard->centred);
    }

    const double observed = (double)guard->observed;
    const double scale = GUESS_MARGIN * (double)guard->scale;
    const double guessing = guard->observed < TQ_ENOUGH_QUERIES ? scale * scale : 0.0;
    for (int c = 0; c < dim; c++) {
        const double seen =
            observed > 0 ? (double)guard->query_sums[head * dim + c] / observed : 0.0;
        guard->queries[c] = fmax(seen, guessing * fmax(guard->raw[c], 1.0));
    }
    tq_pair_energies(guard->rope, guard->queries); /* later ones turn; these keys do not */
    tq_floor_energies(dim, guard->centred);
    tq_floor_energies(dim, guard->queries);
}

static float spread_under(const tq_guard *guard, const uint16_t *balance) {
    return tq_spread_under(guard->dim, guard->centred, guard->queries, balance);
}

static int format_for(const tq_guard *guard, float spread) {
    return tq_narrowest_safe_format(guard->narrowest, (int)guard->keys.format, spread,
                                    guard->max_logit_error);
}

/* The functions that compute are never inlined, so that they stay inside the float mode. */

__attribute__((noinline)) static tq_verdict judge_new(const tq_guard *guard, int64_t head,
                                                      const uint16_t *balance) {
    measure(guard, head, NULL);
    tq_find_balance(guard->dim, guard->centred, guard->queries, guard->halves);
    const float fresh = spread_under(guard, guard->halves);
    const float kept = balance ? spread_under(guard, balance) : fresh;
    const bool keeps = balance && !(fresh < WORTH_A_BALANCE * kept) &&
                       tq_bits(format_for(guard, fresh)) >= tq_bits(format_for(guard, kept));
    const float spread = keeps ? kept : fresh;
    const int format = format_for(guard, spread);
    return (tq_verdict){format, tq_predicted_error(format, spread), keeps};
}

__attribute__((noinline)) static float judge_refill(const tq_guard *guard, int64_t head, int format,
                                                    const uint16_t *balance) {
    measure(guard, head, guard->halves);
    return tq_predicted_error(format, spread_under(guard, balance));
}

tq_verdict tq_guard_new_page(const tq_guard *guard, int64_t head, const uint16_t *balance) {
    const tq_float_mode callers = tq_enter_float_mode();
    const tq_verdict verdict = judge_new(guard, head, balance);
    tq_leave_float_mode(callers);
    return verdict;
}

float tq_guard_refill(const tq_guard *guard, int64_t head, int format, const uint16_t *balance) {
    const tq_float_mode callers = tq_enter_float_mode();
    const float logit_error = judge_refill(guard, head, format, balance);
    tq_leave_float_mode(callers);
    return logit_error;
}
