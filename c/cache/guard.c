#include "cache/guard.h"

#include <math.h>

#include "format/energies.h"
#include "platform/float_mode.h"

/* Models put large queries in the channels of large keys. Taken to be this many times their keys,
 * a head's queries are seldom underrated. */
#define GUESS_MARGIN 1.25
#define WORTH_A_BALANCE 0.9f /* a fresh one has to lower the error to this */

/* A page in ordinary memory, or its sums, and room to judge one head of it. */
typedef struct guard {
    tq_edit *edit;
    int dim;
    tq_rows keys;
    const double *key_sums; /* NULL, or what stands for the keys */
    const float *sums;
    double *raw;
    double *centred;
    double *queries;
    float *floats; /* [kv_heads][dim] */
    uint16_t *halves;
    int64_t bytes; /* of the allocation at `raw` */
} guard;

/* On a CPU nothing has to be copied. */
static tq_status fetch(const guard *self, const void **data, int64_t bytes, void *room,
                       tq_error *error) {
    if (!tq_context_is_gpu(self->edit->context)) return TQ_OK;
    const void *from = *data;
    *data = room;
    return tq_memory_copy(self->edit->context, room, from, bytes, TQ_COPY_FROM_BACKEND,
                          self->edit->launch.stream, error);
}

static tq_status fetch_key_sums(guard *self, int64_t bytes, void *room, tq_error *error) {
    tq_edit *edit = self->edit;
    tq_context *context = edit->context;
    tq_buffer sums = {0};
    TQ_TRY(tq_buffer_reserve_in_order(context, &edit->order, &sums, bytes, error));
    const void *data = sums.data;
    tq_status status =
        context->backend->sum_keys(context->device, &self->keys, edit->options->kv_heads, self->dim,
                                   (void *)sums.data, edit->launch.stream, error);
    if (status == TQ_OK) status = fetch(self, &data, bytes, room, error);
    tq_buffer_release(context, &sums);
    self->key_sums = room;
    return status;
}

/* Call close_guard whatever the status. */
static tq_status open_guard(guard *self, tq_edit *edit, const tq_run *exact, tq_error *error) {
    const tq_cache_options *options = edit->options;
    const int64_t dim = options->key_dim;
    const int64_t sums_bytes = tq_query_sums_bytes(options);
    *self = (guard){
        .edit = edit, .dim = (int)dim, .keys = tq_readable(tq_run_rows(options, exact, 0).keys)};
    const bool takes_sums = edit->context->backend->sum_keys != NULL;
    const int64_t keys_bytes = takes_sums ? options->kv_heads * 2 * dim * (int64_t)sizeof(double)
                               : tq_context_is_gpu(edit->context) ? self->keys.bytes
                                                                  : 0;
    self->bytes = 4 * dim * (int64_t)sizeof(double) + 2 * sums_bytes + keys_bytes;
    TQ_TRY(tq_check_fault(edit->context, &edit->launch, error));
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(edit->context, self->bytes, &memory, error));
    self->raw = memory;
    self->centred = self->raw + dim;
    self->queries = self->centred + dim;
    self->halves = (void *)(self->queries + dim);
    self->floats = (void *)(self->queries + 2 * dim);

    char *room = (char *)self->floats + sums_bytes;
    const void *sums = tq_cache_sums(edit->cache, edit->next.live_sums);
    TQ_TRY(fetch(self, &sums, sums_bytes, room, error));
    self->sums = sums;
    if (takes_sums) return fetch_key_sums(self, keys_bytes, room + sums_bytes, error);
    return fetch(self, &self->keys.data, keys_bytes, room + sums_bytes, error);
}

static tq_status close_guard(const guard *self, tq_status status) {
    tq_host_free(self->edit->context, self->raw, self->bytes);
    return status;
}

/* The functions that compute are never inlined, so that they stay inside the float mode. */
#define IN_FLOAT_MODE(call)                                                                        \
    do {                                                                                           \
        const tq_float_mode callers = tq_enter_float_mode();                                       \
        call;                                                                                      \
        tq_leave_float_mode(callers);                                                              \
    } while (0)

/* Fills in the energies of the head's keys, about `means` if given, and of its queries. */
static void measure(const guard *self, int64_t head, const uint16_t *means) {
    const tq_edit *edit = self->edit;
    if (self->key_sums) {
        const double *sums = self->key_sums + head * 2 * self->dim;
        tq_energies_of_sums(self->dim, sums, sums + self->dim, means, self->raw, self->centred);
    } else {
        tq_rows keys = self->keys;
        keys.data = (const char *)keys.data + head * keys.head_stride;
        tq_measure_keys(&keys, self->dim, means, self->raw, self->centred);
    }

    const double observed = (double)tq_max(edit->next.observed, 1);
    const double scale = GUESS_MARGIN * (double)edit->setup->scale;
    const double guessing = tq_guard_is_guessing(&edit->next) ? scale * scale : 0.0;
    for (int c = 0; c < self->dim; c++) {
        self->queries[c] = fmax((double)self->sums[head * self->dim + c] / observed,
                                guessing * fmax(self->raw[c], 1.0));
    }
    tq_pair_energies(edit->options->rope, self->queries); /* later ones turn; these keys do not */
}

static void measure_and_floor(const guard *self, int64_t head, const uint16_t *means) {
    measure(self, head, means);
    tq_floor_energies(self->dim, self->centred);
    tq_floor_energies(self->dim, self->queries);
}

static int narrowest_safe_format(const tq_cache_options *options, float spread) {
    return tq_guard(TQ_FINE_LADDER, (int)options->key_format, (int)options->window_format, spread,
                    options->max_logit_error);
}

/* Leaves a fresh balance in `halves`, and says whether it should replace `shared`. */
__attribute__((noinline)) static void judge_new(const guard *self, int64_t head,
                                                const tq_balance *shared, tq_stored_head *stored,
                                                bool *is_fresh) {
    const tq_cache_options *options = self->edit->options;
    measure_and_floor(self, head, NULL);
    tq_find_balance(self->dim, self->centred, self->queries, self->halves);
    float spread = tq_spread_under(self->dim, self->centred, self->queries, self->halves);
    *is_fresh = true;
    if (shared) {
        const float kept =
            tq_spread_under(self->dim, self->centred, self->queries, shared->factors);
        *is_fresh =
            spread < WORTH_A_BALANCE * kept || tq_bits(narrowest_safe_format(options, spread)) <
                                                   tq_bits(narrowest_safe_format(options, kept));
        if (!*is_fresh) spread = kept;
    }
    stored->key_format = (uint8_t)narrowest_safe_format(options, spread);
    stored->logit_error = tq_predicted_error(stored->key_format, spread);
}

tq_status tq_guard_new_page(tq_edit *edit, const tq_run *exact, const tq_run *previous,
                            tq_run *page, tq_error *error) {
    guard self;
    tq_status status = open_guard(&self, edit, exact, error);
    for (int64_t head = 0; status == TQ_OK && head < edit->options->kv_heads; head++) {
        tq_stored_head *stored = &page->heads[head];
        tq_balance *shared = previous ? previous->heads[head].balance : NULL;
        bool is_fresh;
        IN_FLOAT_MODE(judge_new(&self, head, shared, stored, &is_fresh));
        if (!tq_is_quantized(stored->key_format)) continue;
        stored->guessed = tq_guard_is_guessing(&edit->next);
        if (is_fresh) {
            status = tq_balance_create(edit->setup, self.halves, edit->launch.stream,
                                       &stored->balance, error);
        } else {
            stored->balance = tq_balance_hold(shared);
        }
    }
    return close_guard(&self, status);
}

static tq_status fetch_key_means(const guard *self, const tq_stored_head *stored, tq_error *error) {
    const char *keys = stored->data + tq_tiled_side_bytes(stored->value_format,
                                                          (int)self->edit->options->value_dim);
    for (int first = 0; first < self->dim; first += TQ_BLOCK) {
        const tq_tiled_part part =
            tq_tiled_part_of(tq_bits(stored->key_format), self->dim, first / TQ_BLOCK);
        const int64_t bytes = tq_row_bytes(TQ_FORMAT_BF16, tq_min(self->dim - first, TQ_BLOCK));
        TQ_TRY(tq_memory_copy(self->edit->context, self->halves + first, keys + part.means, bytes,
                              TQ_COPY_FROM_BACKEND, self->edit->launch.stream, error));
    }
    return TQ_OK;
}

/* `halves` holds the page's means. */
__attribute__((noinline)) static void judge_refilled(const guard *self, int64_t head,
                                                     tq_stored_head *stored) {
    const tq_cache_options *options = self->edit->options;
    measure_and_floor(self, head, self->halves);
    const float predicted = tq_predicted_error(
        stored->key_format,
        tq_spread_under(self->dim, self->centred, self->queries, stored->balance->factors));
    if (predicted > options->max_logit_error) {
        stored->key_format = (uint8_t)options->window_format;
    } else {
        stored->logit_error = fmaxf(stored->logit_error, predicted);
        stored->guessed |= tq_guard_is_guessing(&self->edit->next);
    }
}

tq_status tq_guard_refilled_page(tq_edit *edit, const tq_run *exact, tq_run *page,
                                 tq_error *error) {
    guard self;
    tq_status status = open_guard(&self, edit, exact, error);
    for (int64_t head = 0; status == TQ_OK && head < edit->options->kv_heads; head++) {
        tq_stored_head *stored = &page->heads[head];
        if (!stored->balance) continue;
        status = fetch_key_means(&self, &edit->next.list.cut_page->heads[head], error);
        if (status == TQ_OK) IN_FLOAT_MODE(judge_refilled(&self, head, stored));
        if (tq_is_quantized(stored->key_format)) continue;
        tq_balance_release(edit->setup, stored->balance);
        stored->balance = NULL;
    }
    return close_guard(&self, status);
}

__attribute__((noinline)) static void expect_queries(const guard *self) {
    const double most = tq_query_energy(tq_largest_value(TQ_F32));
    for (int64_t head = 0; head < self->edit->options->kv_heads; head++) {
        measure(self, head, NULL);
        for (int c = 0; c < self->dim; c++) {
            self->floats[head * self->dim + c] = tq_flush((float)fmin(self->queries[c], most));
        }
    }
}

tq_status tq_expect_queries(tq_edit *edit, const tq_run *exact, float *energies, tq_error *error) {
    guard self;
    tq_status status = open_guard(&self, edit, exact, error);
    if (status == TQ_OK) {
        IN_FLOAT_MODE(expect_queries(&self));
        status =
            tq_memory_copy(edit->context, energies, self.floats, tq_query_sums_bytes(edit->options),
                           TQ_COPY_TO_BACKEND, edit->launch.stream, error);
    }
    return close_guard(&self, status);
}
