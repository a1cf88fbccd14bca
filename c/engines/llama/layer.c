#include "layer.h"

#include <stdlib.h>
#include <string.h>

#include "mapping.h"
#include "sealing.h"

tq_context *context;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static bool has_row(const row_set *set, int64_t row) {
    return set->words[row / 64] >> row % 64 & 1;
}
static void add_row(row_set *set, int64_t row) { set->words[row / 64] |= 1ULL << row % 64; }
static void remove_row(row_set *set, int64_t row) { set->words[row / 64] &= ~(1ULL << row % 64); }

static stream *stream_of(const side *s, int64_t p) {
    return &s->streams[p / s->layer->stream_pages];
}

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
        s->streams = calloc((size_t)streams, sizeof *s->streams);
        if (!s->pages || !s->streams) {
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

bool compress_layer(layer *l, const tq_layer_profile *profile) {
    int64_t page_bytes = 0;
    for (int64_t head = 0; head < profile->kv_heads; head++)
        page_bytes += head_bytes(profile, head);
    const size_t balance_bytes = (size_t)(profile->kv_heads * profile->key_dim) * sizeof(uint16_t);
    tq_tiled_page *first_page = calloc((size_t)profile->kv_heads, sizeof *first_page);
    uint16_t *balances = profile->balances ? malloc(balance_bytes) : NULL;
    const bool has_tables = first_page && (balances || !profile->balances);
    uint8_t *codes = has_tables ? map_zeros((size_t)(page_count(l) * page_bytes)) : NULL;
    if (!codes) {
        free(first_page);
        free(balances);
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
    return true;
}

void destroy_layer(layer *l) {
    if (!l) return;
    for (int kind = 0; kind < SIDES; kind++) {
        free(l->sides[kind].pages);
        free(l->sides[kind].streams);
    }
    unmap(l->codes, (size_t)(page_count(l) * l->page_bytes));
    free(l->first_page);
    free(l->balances);
    free(l);
}

int64_t bytes_when_full(const layer *l) {
    const int64_t exact_page = page_row_bytes(&l->sides[KEYS]) + page_row_bytes(&l->sides[VALUES]);
    const int64_t sinks_and_window = smaller(1 + HOT_WINDOW / PAGE, l->stream_pages);
    const int64_t sealed = is_compressed(l) ? l->stream_pages - sinks_and_window : 0;
    return l->stream_count * (sealed * l->page_bytes + (l->stream_pages - sealed) * exact_page);
}

/* ---- Opening and sealing ---- */

static void use_page(side *s, int64_t p) {
    stream *owner = stream_of(s, p);
    const int64_t through = p % s->layer->stream_pages + 1;
    if (owner->used_pages < through) owner->used_pages = through;
}

static void open_page(side *s, int64_t p) {
    page *opened = &s->pages[p];
    if (opened->state == SEALED) decode_rows(s, p, 0, PAGE, rows_of(s, p));
    opened->state = opened->state == UNUSED || opened->state == EXACT ? EXACT : REOPENED;
    use_page(s, p);
}

void open_cell(side *s, int64_t cell) {
    const int64_t p = cell / PAGE, row = cell % PAGE;
    page *opened = &s->pages[p];
    open_page(s, p);
    stream_of(s, p)->clock += !has_row(&opened->written, row);
    opened->written_at = stream_of(s, p)->clock;
    add_row(&opened->written, row);
    remove_row(&opened->sinks, row);
    s->layer->is_restoring_keys = false;
}

void mark_sink(layer *l, int64_t cell) {
    add_row(&l->sides[KEYS].pages[cell / PAGE].sinks, cell % PAGE);
}

bool settle_page(layer *l, int64_t p) {
    const bool has_keys = l->sides[KEYS].pages[p].state == SEALED;
    const bool has_values = l->sides[VALUES].pages[p].state == SEALED;
    if (has_keys != has_values) open_page(&l->sides[has_keys ? KEYS : VALUES], p);
    return has_keys && has_values;
}

/* A page that cannot be sealed, since it holds a NaN, stays exact and waits for another turn. */
static void seal_page(side *s, int64_t p) {
    page *sealed = &s->pages[p];
    if (encode_rows(s, p)) {
        give_back(rows_of(s, p), (size_t)page_row_bytes(s));
        *sealed = (page){.state = SEALED, .sinks = sealed->sinks, .written_at = sealed->written_at};
    } else {
        sealed->state = EXACT;
        sealed->written_at = stream_of(s, p)->clock;
    }
}

static bool is_due(const side *s, int64_t p) {
    const page *candidate = &s->pages[p];
    const row_set *sinks = &s->layer->sides[KEYS].pages[p].sinks;
    return candidate->state != UNUSED && candidate->state != SEALED &&
           !(sinks->words[0] | sinks->words[1]) &&
           stream_of(s, p)->clock - candidate->written_at >= HOT_WINDOW;
}

void seal_due_pages(side *s) {
    const layer *l = s->layer;
    for (int64_t index = 0; is_compressed(l) && index < l->stream_count; index++) {
        const int64_t first = index * l->stream_pages;
        for (int64_t p = first; p < first + s->streams[index].used_pages; p++) {
            if (is_due(s, p)) seal_page(s, p);
        }
    }
}

static bool drop_pages(side *s, int64_t stream_index, int64_t kept) {
    stream *owner = &s->streams[stream_index];
    if (owner->used_pages <= kept) return false;
    const int64_t first = stream_index * s->layer->stream_pages + kept;
    const int64_t count = owner->used_pages - kept;
    give_back(rows_of(s, first), (size_t)(count * page_row_bytes(s)));
    memset(&s->pages[first], 0, (size_t)count * sizeof *s->pages);
    owner->used_pages = kept;
    return true;
}

void keep_pages(layer *l, int64_t stream_index, int64_t kept) {
    const bool had_keys = drop_pages(&l->sides[KEYS], stream_index, kept);
    const bool had_values = drop_pages(&l->sides[VALUES], stream_index, kept);
    if (!is_compressed(l) || !(had_keys || had_values)) return;
    give_back(l->codes + (stream_index * l->stream_pages + kept) * l->page_bytes,
              (size_t)((l->stream_pages - kept) * l->page_bytes));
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

/* ---- Saved state ---- */

void read_bytes(side *s, int64_t offset, int64_t bytes, uint8_t *to) {
    for (int64_t done = 0, part; done < bytes; done += part) {
        const int64_t p = (offset + done) / page_row_bytes(s);
        const int64_t within = (offset + done) % page_row_bytes(s);
        part = smaller(bytes - done, page_row_bytes(s) - within);
        const bool is_whole_rows = within % s->row_bytes == 0 && part % s->row_bytes == 0;
        if (s->pages[p].state == SEALED && is_whole_rows) {
            decode_rows(s, p, within / s->row_bytes, part / s->row_bytes, to + done);
            continue;
        }
        if (s->pages[p].state == SEALED) open_page(s, p);
        memcpy(to + done, rows_of(s, p) + within, (size_t)part);
    }
}

/* The host restores a sequence's keys and then its values, each from the first cell on. That cell
 * is all that we learn of where the sequence starts. */
void write_bytes(side *s, int64_t offset, int64_t bytes, const uint8_t *from, uint8_t filler) {
    bool is_start = s->kind == KEYS && !s->layer->is_restoring_keys;
    for (int64_t done = 0, part; done < bytes; done += part, is_start = false) {
        const int64_t at = offset + done;
        part = smaller(bytes - done, page_row_bytes(s) - at % page_row_bytes(s));
        for (int64_t cell = at / s->row_bytes; cell * s->row_bytes < at + part; cell++) {
            open_cell(s, cell);
        }
        if (from) {
            memcpy(s->rows + at, from + done, (size_t)part);
        } else {
            memset(s->rows + at, filler, (size_t)part);
        }
        if (is_start) mark_sink(s->layer, at / s->row_bytes);
        s->pages[at / page_row_bytes(s)].is_restored = true;
        if ((at + part) % page_row_bytes(s) == 0) seal_due_pages(s);
    }
    s->layer->is_restoring_keys = s->kind == KEYS;
}

void copy_stream(side *s, int64_t from, int64_t to) {
    drop_pages(s, to, 0);
    s->streams[to] = s->streams[from];
    for (int64_t i = 0; i < s->streams[from].used_pages; i++) {
        const int64_t source = from * s->layer->stream_pages + i;
        const int64_t target = to * s->layer->stream_pages + i;
        const page_state state = s->pages[source].state;
        s->pages[target] = s->pages[source];
        if (state != UNUSED && state != EXACT) copy_codes(s, source, target);
        if (state != UNUSED && state != SEALED) {
            memcpy(rows_of(s, target), rows_of(s, source), (size_t)page_row_bytes(s));
        }
    }
}
