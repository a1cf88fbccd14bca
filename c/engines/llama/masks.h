/* What the queries of a graph see. Its layers share their masks, so each is read once. */
#ifndef PLUGIN_MASKS_H
#define PLUGIN_MASKS_H

#include "nodes.h"

/* For one slice. Cells count from its stream's start, and positions from `first`. */
typedef struct sight {
    int64_t first, end; /* no cell outside is seen; `first` starts a page */
    /* Most masks only say that the queries end one run of cells, which needs no mask. */
    bool is_causal;
    int64_t query_position;
    tq_mask mask;
    uint16_t *by_cell; /* the mask, if the host's columns are not in the order of the cells */
} sight;

/* An array with one for each slice, or NULL when memory runs out. */
sight *read_masks(const attention_node *node);
/* Whether a query of the slice sees a cell. */
bool sees(const sight *s, int64_t token, int64_t cell);
void free_sights(sight *sights, int64_t slices);

#endif
