/* Reading the tokens of a saved cache. No run is made before the file has been seen to hold it. */
#include <math.h>

#include "api/profiles.h"
#include "cache/file/header.h"
#include "cache/file/reader.h"
#include "layer/choices.h"
#include "layer/values.h"

typedef struct loader {
    tq_reader *in;
    int version;
    const tq_cache_setup *setup;
    const tq_run *previous; /* the last sealed page */
} loader;

/* A cut page's keys may have become exact, whatever the guard's limit. */
static bool is_possible(const loader *self, int64_t head, const tq_stored_head *stored,
                        bool is_tiled) {
    const tq_cache_options *options = &self->setup->options;
    tq_stored_head choices[TQ_FORMATS + 1];
    int count = tq_list_choices(options, head, is_tiled, choices);
    if (self->version >= 2 && choices[0].conditioned) {
        choices[count++] = (tq_stored_head){.key_format = (uint8_t)options->window_format,
                                            .value_format = choices[0].value_format};
    }
    for (int i = 0; i < count; i++) {
        if (stored->key_format == choices[i].key_format &&
            stored->value_format == choices[i].value_format &&
            stored->conditioned == choices[i].conditioned) {
            return true;
        }
    }
    return false;
}

/* Row pages come from classic schemes and from version 1, and so never follow a tiled page. */
static bool may_have_layout(const loader *self, bool is_tiled) {
    const tq_cache_options *options = &self->setup->options;
    if (is_tiled) return self->version >= 2 && tq_seals_tiled_pages(options);
    return !options->profile && !(self->previous && self->previous->is_tiled);
}

static tq_status read_balance(const loader *self, int64_t head, bool is_own, tq_stored_head *stored,
                              tq_error *error) {
    const tq_cache_options *options = &self->setup->options;
    if (!is_own) {
        stored->balance =
            tq_balance_hold(self->previous ? self->previous->heads[head].balance : NULL);
        return stored->balance ? TQ_OK : TQ_MALFORMED(error, "a page has no balance");
    }
    uint16_t factors[TQ_MAX_HEAD_DIM];
    TQ_TRY(tq_read_to_host(self->in, factors, tq_balance_bytes(options), error));
    if (!tq_is_safe_balance(factors, options->key_dim)) {
        return TQ_MALFORMED(error, "a balance is out of range");
    }
    return tq_balance_create(self->setup, factors, NULL, &stored->balance, error);
}

static tq_status read_entry(const loader *self, int64_t head, tq_run *page, tq_error *error) {
    tq_file_entry entry = {0};
    TQ_TRY(tq_read_to_host(self->in, &entry, sizeof entry, error));
    const bool is_tiled = entry.layout == TQ_TILED;
    const bool has_balance =
        is_tiled && !self->setup->options.profile && tq_is_quantized(entry.key_format);
    const int flags = (has_balance ? TQ_OWN_BALANCE : 0) | (self->version >= 2 ? TQ_GUESSED : 0);
    if (!(entry.logit_error >= 0 && entry.logit_error < INFINITY) || entry.layout > TQ_TILED ||
        (entry.flags & ~flags) != 0) {
        return TQ_MALFORMED(error, "a page's entry is out of range");
    }
    if (head == 0) page->is_tiled = is_tiled;
    tq_stored_head *stored = &page->heads[head];
    *stored = (tq_stored_head){.logit_error = entry.logit_error,
                               .key_format = entry.key_format,
                               .value_format = entry.value_format,
                               .conditioned = entry.layout == TQ_CONDITIONED_ROWS,
                               .guessed = entry.flags & TQ_GUESSED};
    if (is_tiled != page->is_tiled || !may_have_layout(self, is_tiled) ||
        !is_possible(self, head, stored, is_tiled)) {
        return TQ_MALFORMED(error, "a page has formats that its options rule out");
    }
    return has_balance ? read_balance(self, head, entry.flags & TQ_OWN_BALANCE, stored, error)
                       : TQ_OK;
}

/* Any bytes are safe in a sealed page: whatever reads it refuses what is not finite. */
static tq_status fill_sealed(const loader *self, tq_run *page, tq_error *error) {
    const tq_cache_options *options = &self->setup->options;
    int64_t bytes = 0;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        TQ_TRY(read_entry(self, head, page, error));
        bytes += tq_run_head_bytes(options, page, head);
    }
    TQ_TRY(tq_expect_bytes(self->in, bytes, error));
    TQ_TRY(tq_run_allocate(self->setup, page, error));
    return tq_read_to_backend(self->in, page->memory.data, bytes, (tq_float_rule){0}, error);
}

static tq_status read_sealed(loader *self, tq_run_list *list, bool was_cut, tq_error *error) {
    tq_run *page = NULL;
    TQ_TRY(tq_run_describe(self->setup, TQ_PAGE_TOKENS, &page, error));
    if (was_cut) {
        tq_list_set_cut_page(self->setup, list, page);
    } else {
        TQ_TRY(tq_list_push(self->setup, list, page, error));
    }
    TQ_TRY(fill_sealed(self, page, error));
    self->previous = page;
    return TQ_OK;
}

static tq_status read_exact(const loader *self, tq_cache_state *state, int64_t start,
                            tq_error *error) {
    const tq_cache_options *options = &self->setup->options;
    tq_reader *in = self->in;
    const int64_t tokens = tq_tokens_from(options, state, start);
    TQ_TRY(tq_expect_bytes(in, options->kv_heads * tokens * tq_exact_token_bytes(options), error));
    tq_run *run = NULL;
    TQ_TRY(tq_run_create_exact(self->setup, tq_run_end(options, start) - start, &run, error));
    const tq_kv_rows rows = tq_run_rows(options, run, 0);
    TQ_TRY(tq_list_push(self->setup, &state->list, run, error));

    const tq_format format = options->window_format;
    const tq_float_rule value = {"a value", format, tq_value_limit(options, options->value_format)};
    const tq_float_rule key = {"a key", format, tq_value_limit(options, options->key_format)};
    for (int64_t head = 0; head < options->kv_heads; head++) {
        const int64_t offset = head * rows.values.head_stride;
        TQ_TRY(tq_read_to_backend(in, (char *)rows.values.data + offset,
                                  tokens * rows.values.row_stride, value, error));
        TQ_TRY(tq_read_to_backend(in, (char *)rows.keys.data + offset,
                                  tokens * rows.keys.row_stride, key, error));
    }
    return TQ_OK;
}

tq_status tq_read_runs(tq_reader *in, int version, tq_cache *cache, tq_error *error) {
    const tq_cache_options *options = &cache->setup->options;
    tq_cache_state *state = &cache->state;
    loader self = {in, version, cache->setup, NULL};
    for (int64_t start = state->first_held; start < state->length;
         start = tq_run_end(options, start)) {
        if (start == state->window_start && state->kept_rows > 0) {
            TQ_TRY(read_sealed(&self, &state->list, true, error));
        }
        TQ_TRY(tq_is_sealed(options, state, start) ? read_sealed(&self, &state->list, false, error)
                                                   : read_exact(&self, state, start, error));
    }
    return TQ_OK;
}
