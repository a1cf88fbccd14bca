#include "layer.h"

#include <stdlib.h>
#include <string.h>

#include "mapping.h"

tq_context *context;

/* ---- A layer's life ---- */

layer *create_layer(int64_t index, int64_t streams, int64_t cells, void *const rows[SIDES],
                    const int64_t row_bytes[SIDES]) {
    layer *l = calloc(1, sizeof *l);
    if (!l) return NULL;
    *l = (layer){.index = index, .stream_count = streams, .stream_pages = cells / PAGE};
    for (int kind = 0; kind < SIDES; kind++) {
        side *s = &l->sides[kind];
        *s = (side){.layer = l, .kind = kind, .rows = rows[kind], .row_bytes = row_bytes[kind]};
        s->pages = calloc((size_t)page_count(l), sizeof *s->pages);
        s->used_pages = calloc((size_t)streams, sizeof *s->used_pages);
        if (!s->pages || !s->used_pages) {
            destroy_layer(l);
            return NULL;
        }
    }
    return l;
}

static uint8_t stored_format(tq_format format) {
    return (uint8_t)(tq_format_is_quantized(format) ? format : TQ_FORMAT_F16);
}

static int64_t head_bytes(const tq_layer_profile *profile, int64_t head) {
    return tq_tiled_page_bytes(stored_format(profile->heads[head].key_format),
                               stored_format(profile->heads[head].value_format), profile->key_dim,
                               profile->value_dim);
}

bool compress_layer(layer *l, const tq_layer_profile *profile, fit_counts *counts) {
    int64_t page_bytes = 0;
    for (int64_t head = 0; head < profile->kv_heads; head++)
        page_bytes += head_bytes(profile, head);
    const size_t balance_bytes = (size_t)(profile->kv_heads * profile->key_dim) * sizeof(uint16_t);
    tq_tiled_page *first_page = calloc((size_t)profile->kv_heads, sizeof *first_page);
    uint16_t *balances = profile->balances ? malloc(balance_bytes) : NULL;
    double *query_sums = calloc((size_t)(profile->kv_heads * profile->key_dim), sizeof(double));
    const bool has_tables = first_page && query_sums && (balances || !profile->balances);
    uint8_t *codes = has_tables ? map_zeros((size_t)(page_count(l) * page_bytes)) : NULL;
    if (!codes) {
        free(first_page);
        free(balances);
        free(query_sums);
        return false;
    }

    if (balances) memcpy(balances, profile->balances, balance_bytes);
    for (int64_t head = 0, at = 0; head < profile->kv_heads; at += head_bytes(profile, head++)) {
        first_page[head] =
            (tq_tiled_page){.data = codes + at,
                            .balance = balances ? balances + head * profile->key_dim : NULL,
                            .key_format = stored_format(profile->heads[head].key_format),
                            .value_format = stored_format(profile->heads[head].value_format)};
    }
    l->heads = profile->kv_heads;
    l->sides[KEYS].dim = profile->key_dim;
    l->sides[VALUES].dim = profile->value_dim;
    l->first_page = first_page;
    l->balances = balances;
    l->codes = codes;
    l->page_bytes = page_bytes;
    l->fit = (fit){counts, profile->max_logit_error, profile->key_dim, 0, query_sums};
    return true;
}

void destroy_layer(layer *l) {
    if (!l) return;
    for (int kind = 0; kind < SIDES; kind++) {
        free(l->sides[kind].pages);
        free(l->sides[kind].used_pages);
    }
    unmap(l->codes, (size_t)(page_count(l) * l->page_bytes));
    free(l->first_page);
    free(l->balances);
    free(l->fit.query_sums);
    free(l);
}

/* ---- Between rows and codes ---- */

static int64_t head_offset(const side *s, int64_t head) { return head * s->dim * 2; }

static int64_t side_bytes(tq_format format, int64_t dim) {
    return tq_tiled_page_bytes(format, format, dim, dim) / 2;
}

static uint8_t *codes_of(const side *s, int64_t p, int64_t head, size_t *bytes) {
    const tq_tiled_page tiled = tiled_page_of(s->layer, p, head);
    const int64_t keys_at = side_bytes(tiled.value_format, s->layer->sides[VALUES].dim);
    *bytes = (size_t)(s->kind == KEYS ? side_bytes(tiled.key_format, s->dim) : keys_at);
    return (uint8_t *)tiled.data + (s->kind == KEYS ? keys_at : 0);
}

/* Codes that sealing has accepted always decode. */
void decode_rows(const side *s, int64_t p, int64_t first, int64_t count, uint8_t *to) {
    for (int64_t head = 0; head < s->layer->heads; head++) {
        const tq_tiled_page tiled = tiled_page_of(s->layer, p, head);
        const int64_t at = head_offset(s, head);
        tq_decode_tiled_args args = {.size = sizeof args,
                                     .kv_heads = 1,
                                     .key_dim = s->layer->sides[KEYS].dim,
                                     .value_dim = s->layer->sides[VALUES].dim,
                                     .pages = &tiled,
                                     .first = first,
                                     .count = count};
        *(s->kind == KEYS ? &args.keys : &args.values) =
            (tq_mutable_rows){to + at, count * s->row_bytes - at, TQ_FORMAT_F16, s->row_bytes};
        tq_decode_tiled(context, &args, NULL, NULL);
    }
}

/* After a failure the codes are of no use. */
static bool encode_rows(const side *s, int64_t p) {
    const page *known = &s->pages[p];
    tq_status status = TQ_OK;
    for (int64_t head = 0; status == TQ_OK && head < s->layer->heads; head++) {
        const tq_tiled_page tiled = tiled_page_of(s->layer, p, head);
        const int64_t at = head_offset(s, head);
        tq_seal_tiled_args args = {.size = sizeof args,
                                   .kv_heads = 1,
                                   .key_dim = s->layer->sides[KEYS].dim,
                                   .value_dim = s->layer->sides[VALUES].dim,
                                   .pages = &tiled};
        *(s->kind == KEYS ? &args.keys : &args.values) =
            (tq_rows){rows_of(s, p) + at, page_row_bytes(s) - at, TQ_FORMAT_F16, s->row_bytes};
        status = known->state != EXACT ? tq_update_tiled(context, &args, NULL)
                 : known->is_restored  ? tq_recover_tiled(context, &args, NULL)
                                       : tq_seal_tiled(context, &args, NULL, NULL);
    }
    return status == TQ_OK;
}

static void check_fit(const side *keys, int64_t p) {
    uint16_t *decoded = malloc((size_t)(FIT_ROWS * keys->row_bytes));
    if (!decoded) return;
    decode_rows(keys, p, 0, FIT_ROWS, (uint8_t *)decoded);
    for (int64_t head = 0; head < keys->layer->heads; head++) {
        note_page(&keys->layer->fit, head, (const uint16_t *)rows_of(keys, p) + head * keys->dim,
                  decoded + head * keys->dim, keys->row_bytes / 2);
    }
    free(decoded);
}

/* ---- Opening and sealing ---- */

void open_page(side *s, int64_t p) {
    page *opened = &s->pages[p];
    if (opened->state == SEALED) decode_rows(s, p, 0, PAGE, rows_of(s, p));
    opened->state = opened->state == UNUSED || opened->state == EXACT ? EXACT : REOPENED;
    int64_t *used = &s->used_pages[p / s->layer->stream_pages];
    if (*used <= p % s->layer->stream_pages) *used = p % s->layer->stream_pages + 1;
}

/* Once every row is new, the old codes would only take memory. */
void open_cell(side *s, int64_t cell) {
    const int64_t p = cell / PAGE, row = cell % PAGE;
    page *opened = &s->pages[p];
    open_page(s, p);
    opened->is_restored = false;
    opened->written[row / 64] |= 1ULL << row % 64;
    if (opened->state != REOPENED || ~(opened->written[0] & opened->written[1])) return;
    opened->state = EXACT;
    for (int64_t head = 0; head < s->layer->heads; head++) {
        size_t bytes;
        uint8_t *codes = codes_of(s, p, head, &bytes);
        give_back(codes, bytes);
    }
}

bool settle_page(layer *l, int64_t p) {
    const bool has_keys = l->sides[KEYS].pages[p].state == SEALED;
    const bool has_values = l->sides[VALUES].pages[p].state == SEALED;
    if (has_keys != has_values) open_page(&l->sides[has_keys ? KEYS : VALUES], p);
    return has_keys && has_values;
}

/* A page that cannot be sealed, since it holds a NaN, stays exact. */
static void seal_page(side *s, int64_t p) {
    page *sealed = &s->pages[p];
    if (!encode_rows(s, p)) {
        sealed->state = EXACT;
        return;
    }
    if (s->kind == KEYS && sealed->state == EXACT && !sealed->is_restored) check_fit(s, p);
    give_back(rows_of(s, p), (size_t)page_row_bytes(s));
    *sealed = (page){.state = SEALED};
}

void seal_if_due(side *s, int64_t p) {
    const page_state state = s->pages[p].state;
    if (state != UNUSED && state != SEALED && is_compressed(s->layer) &&
        !is_held(s->layer->history, p)) {
        seal_page(s, p);
    }
}

static void seal_pages(side *s, bool only_restored) {
    for (int64_t index = 0; index < s->layer->stream_count; index++) {
        const int64_t first = index * s->layer->stream_pages;
        for (int64_t p = first; p < first + s->used_pages[index]; p++) {
            if (!only_restored || s->pages[p].is_restored) seal_if_due(s, p);
            s->pages[p].is_restored = false; /* if it is held, it was exact when saved */
        }
    }
}

void seal_due_pages(side *s) { seal_pages(s, false); }

void seal_restored_pages(layer *l) {
    for (int kind = 0; l->has_restored_pages && kind < SIDES; kind++) {
        seal_pages(&l->sides[kind], true);
    }
    l->has_restored_pages = false;
}

/* ---- Streams ---- */

static bool drop_pages(side *s, int64_t stream_index, int64_t kept) {
    const int64_t first = stream_index * s->layer->stream_pages + kept;
    const int64_t count = s->used_pages[stream_index] - kept;
    if (count <= 0) return false;
    give_back(rows_of(s, first), (size_t)(count * page_row_bytes(s)));
    memset(&s->pages[first], 0, (size_t)count * sizeof *s->pages);
    s->used_pages[stream_index] = kept;
    return true;
}

void keep_pages(layer *l, int64_t stream_index, int64_t kept) {
    keep_cells(l->history, stream_index, kept * PAGE);
    const bool had_keys = drop_pages(&l->sides[KEYS], stream_index, kept);
    const bool had_values = drop_pages(&l->sides[VALUES], stream_index, kept);
    if (!is_compressed(l) || !(had_keys || had_values)) return;
    give_back(l->codes + (stream_index * l->stream_pages + kept) * l->page_bytes,
              (size_t)((l->stream_pages - kept) * l->page_bytes));
}

void copy_stream(side *s, int64_t from, int64_t to) {
    if (is_leading(s)) copy_history(s->layer->history, from, to);
    drop_pages(s, to, 0);
    s->used_pages[to] = s->used_pages[from];
    for (int64_t i = 0; i < s->used_pages[from]; i++) {
        const int64_t source = from * s->layer->stream_pages + i;
        const int64_t target = to * s->layer->stream_pages + i;
        const page_state state = s->pages[source].state;
        s->pages[target] = s->pages[source];
        for (int64_t head = 0; state != UNUSED && state != EXACT && head < s->layer->heads;
             head++) {
            size_t bytes;
            const uint8_t *codes = codes_of(s, source, head, &bytes);
            uint8_t *copy = codes_of(s, target, head, &bytes);
            memcpy(copy, codes, bytes);
        }
        if (state != UNUSED && state != SEALED) {
            memcpy(rows_of(s, target), rows_of(s, source), (size_t)page_row_bytes(s));
        }
    }
}

/* ---- Other kernels ---- */

void lend_page(side *s, int64_t p) {
    if (s->pages[p].state != SEALED) return;
    decode_rows(s, p, 0, PAGE, rows_of(s, p));
    s->pages[p].state = LENT;
}

/* A kernel may rewrite even the cells that were never used, which takes memory for them. */
void take_page_back(side *s, int64_t p) {
    if (s->pages[p].state == LENT) seal_page(s, p);
    if (s->pages[p].state != UNUSED) return;
    const uint16_t *halves = (const uint16_t *)rows_of(s, p);
    unsigned any = 0;
    for (int64_t i = 0; i < page_row_bytes(s) / 2; i++) any |= halves[i];
    if ((any & INT16_MAX) == 0) give_back(rows_of(s, p), (size_t)page_row_bytes(s));
}
