#include "masks.h"

#include <stdlib.h>

typedef struct row_summary {
    int64_t first, end, seen; /* columns */
    bool has_bias;
} row_summary;

static row_summary summarize(const uint16_t *row, int64_t columns) {
    row_summary summary = {.end = columns};
    while (summary.end > 0 && row[summary.end - 1] == HIDDEN) summary.end--;
    while (summary.first < summary.end && row[summary.first] == HIDDEN) summary.first++;
    int32_t seen = 0, unbiased = 0;
    for (int64_t column = summary.first; column < summary.end; column++) {
        seen += row[column] != HIDDEN;
        unbiased += (row[column] & INT16_MAX) == 0;
    }
    summary.seen = seen;
    summary.has_bias = unbiased != seen;
    return summary;
}

static const int32_t *table_row(const attention_node *node, int64_t slice) {
    const tensor *table = node->table;
    return table ? (const int32_t *)((const char *)table->data + slice * table->nb[1]) : NULL;
}

/* Fills in the sight in terms of columns. */
static void read_columns(const attention_node *node, int64_t slice, sight *s) {
    const row_summary top = summarize(mask_row(node, slice, 0), node->mask->ne[0]);
    s->first = node->mask->ne[0];
    s->is_causal = top.seen > 0 && top.first % PAGE == 0;
    s->query_position = top.seen - 1;
    for (int64_t token = 0; token < node->tokens; token++) {
        const row_summary row =
            token ? summarize(mask_row(node, slice, token), node->mask->ne[0]) : top;
        s->is_causal &= !row.has_bias && row.first == top.first && row.seen == top.seen + token &&
                        row.end == row.first + row.seen;
        if (row.seen == 0) continue;
        if (row.first < s->first) s->first = row.first;
        if (row.end > s->end) s->end = row.end;
    }
    s->first = s->end ? s->first / PAGE * PAGE : 0;
}

static bool lists_whole_pages_in_order(const int32_t *table, const sight *s) {
    bool is_in_order = table[s->first] >= 0 && table[s->first] % PAGE == 0;
    for (int64_t column = s->first; column < s->end; column++) {
        is_in_order &= table[column] == table[s->first] + column - s->first;
    }
    return is_in_order;
}

/* A table pads its rows with negative cells. */
static bool order_by_cell(const attention_node *node, int64_t slice, sight *s) {
    const int32_t *table = table_row(node, slice);
    int64_t first = node->cells, end = 0;
    for (int64_t column = s->first; column < s->end; column++) {
        if (table[column] >= 0 && table[column] < first) first = table[column];
        if (table[column] >= end) end = table[column] + 1;
    }
    first = end ? first / PAGE * PAGE : 0;
    const int64_t width = end - first, bytes = node->tokens * width * 2;
    s->by_cell = malloc((size_t)bytes + 1);
    if (!s->by_cell) return false;
    for (int64_t token = 0; token < node->tokens; token++) {
        const uint16_t *from = mask_row(node, slice, token);
        uint16_t *to = s->by_cell + token * width;
        for (int64_t cell = 0; cell < width; cell++) to[cell] = HIDDEN;
        for (int64_t column = s->first; column < s->end; column++) {
            if (table[column] >= 0) to[table[column] - first] = from[column];
        }
    }
    s->first = first;
    s->end = end;
    s->is_causal = false;
    s->mask = (tq_mask){s->by_cell, bytes, TQ_MASK_F16, width * 2};
    return true;
}

static bool read_slice(const attention_node *node, int64_t slice, sight *s) {
    read_columns(node, slice, s);
    const int32_t *table = table_row(node, slice);
    if (table && !lists_whole_pages_in_order(table, s)) return order_by_cell(node, slice, s);

    const int64_t stride = (int64_t)node->mask->nb[1], width = s->end - s->first;
    if (!s->is_causal) {
        s->mask = (tq_mask){mask_row(node, slice, 0) + s->first,
                            (node->tokens - 1) * stride + width * 2, TQ_MASK_F16, stride};
    }
    if (table) s->first = table[s->first];
    s->end = s->first + width;
    return true;
}

sight *read_masks(const attention_node *node) {
    sight *sights = calloc((size_t)node->slices, sizeof *sights);
    for (int64_t slice = 0; sights && slice < node->slices; slice++) {
        if (read_slice(node, slice, &sights[slice])) continue;
        free_sights(sights, node->slices);
        return NULL;
    }
    return sights;
}

bool sees(const sight *s, int64_t token, int64_t cell) {
    if (cell < s->first || cell >= s->end) return false;
    if (s->is_causal) return cell - s->first <= s->query_position + token;
    const char *row = (const char *)s->mask.data + token * s->mask.row_stride;
    return ((const uint16_t *)row)[cell - s->first] != HIDDEN;
}

void free_sights(sight *sights, int64_t slices) {
    for (int64_t slice = 0; sights && slice < slices; slice++) free(sights[slice].by_cell);
    free(sights);
}
