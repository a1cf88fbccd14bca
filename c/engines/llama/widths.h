/* How wide a cache's heads are stored, as TURBOQUANT_LLAMA_PROFILE says. */
#ifndef PLUGIN_WIDTHS_H
#define PLUGIN_WIDTHS_H

#include "host/host.h"
#include "layer.h"

/* One of the three holds, once it is open. */
typedef struct widths {
    tq_profile *profile;
    bool is_8_bits;    /* for every head, which is safe with no profile */
    bool is_measuring; /* the layers stay exact */
} widths;

/* The calls that give false have said why. */
bool open_widths(widths *w);
void close_widths(widths *w);
bool has_widths(const widths *w, int64_t layer_index);
/* The values in a cell's rows, which is all that is known when the cache is made. */
bool check_row_widths(const widths *w, int64_t layer_index, int64_t keys, int64_t values);
/* At a layer's first attention, whose node shows the heads and RoPE. */
bool apply_widths(widths *w, layer *l, const tensor *attention);

#endif
