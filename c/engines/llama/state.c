/* State is float16 rows and nothing else, so that stock llama.cpp can read it. Yet a restored
 * conversation has to keep the same pages exact as the saved one. So the few rows at which it or
 * its prompts end are tagged, in the last bits of the leading side's first values. */
#include "state.h"

#include <string.h>

#define TAGGED_VALUES 32
#define TAG 0x9E3779B4u /* with ends_at in its two lowest bits */
#define ENDS (ENDS_CONVERSATION | ENDS_PROMPT)

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static unsigned read_tag(const side *s, const uint8_t *row) {
    uint16_t values[TAGGED_VALUES];
    if (s->row_bytes < (int64_t)sizeof values) return 0;
    memcpy(values, row, sizeof values);
    uint32_t bits = 0;
    for (int i = 0; i < TAGGED_VALUES; i++) bits |= (values[i] & 1u) << i;
    return (bits & ~(uint32_t)ENDS) == TAG ? bits & ENDS : 0;
}

static void write_tag(const side *s, uint8_t *row, unsigned ends) {
    uint16_t values[TAGGED_VALUES];
    if (s->row_bytes < (int64_t)sizeof values || read_tag(s, row) == ends) return;
    memcpy(values, row, sizeof values);
    for (int i = 0; i < TAGGED_VALUES; i++) {
        values[i] = (uint16_t)((values[i] & ~1u) | ((TAG | ends) >> i & 1));
    }
    memcpy(row, values, sizeof values);
}

static void tag_rows(const side *s, int64_t first_cell, int64_t count, uint8_t *rows) {
    for (int64_t i = 0; is_leading(s) && i < count; i++) {
        write_tag(s, rows + i * s->row_bytes, ends_at(s->layer->history, first_cell + i));
    }
}

void read_bytes(side *s, int64_t offset, int64_t bytes, uint8_t *to) {
    end_restoring(s->layer->history);
    for (int64_t done = 0, part; done < bytes; done += part) {
        const int64_t at = offset + done, p = at / page_row_bytes(s), cell = at / s->row_bytes;
        part = smaller(bytes - done, page_row_bytes(s) - at % page_row_bytes(s));
        const int64_t count = at % s->row_bytes == 0 ? part / s->row_bytes : 0;
        if (s->pages[p].state == SEALED && part == count * s->row_bytes) {
            decode_rows(s, p, cell % PAGE, count, to + done);
            tag_rows(s, cell, count, to + done);
            continue;
        }
        if (s->pages[p].state == SEALED) open_page(s, p);
        tag_rows(s, cell, count, s->rows + at); /* in place, so that the two go on alike */
        memcpy(to + done, s->rows + at, (size_t)part);
    }
}

/* The host restores a sequence one tensor after another, and the leading side comes first. */
void write_bytes(side *s, int64_t offset, int64_t bytes, const uint8_t *from, uint8_t filler) {
    history *h = s->layer->history;
    if (!is_leading(s)) end_restoring(h);
    for (int64_t done = 0, part; done < bytes; done += part) {
        const int64_t at = offset + done, p = at / page_row_bytes(s);
        part = smaller(bytes - done, page_row_bytes(s) - at % page_row_bytes(s));
        const int64_t end_cell = (at + part) / s->row_bytes;
        open_page(s, p);
        if (from) {
            memcpy(s->rows + at, from + done, (size_t)part);
        } else {
            memset(s->rows + at, filler, (size_t)part);
        }
        for (int64_t cell = at / s->row_bytes; cell < end_cell; cell++) {
            open_cell(s, cell);
            if (is_leading(s)) restore_cell(h, cell, read_tag(s, s->rows + cell * s->row_bytes));
        }
        s->pages[p].is_restored = s->layer->has_restored_pages = true;
        if (!is_leading(s) && end_cell == (p + 1) * PAGE) seal_if_due(s, p);
    }
}
