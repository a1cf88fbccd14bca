/* One layer of llama.cpp's cache: a tensor of keys and one of values, with a row for each cell.
 *
 * The pages that the history holds lie in the tensors' own memory, where ggml's kernels write them.
 * The others are sealed, and their rows' memory is given back. */
#ifndef PLUGIN_LAYER_H
#define PLUGIN_LAYER_H

#include "fit.h"
#include "history.h"

enum { KEYS, VALUES, SIDES };

typedef enum page_state {
    UNUSED,   /* rows of zeros */
    EXACT,    /* rows */
    SEALED,   /* codes */
    REOPENED, /* rows, decoded and since written to, and the codes that they came from */
    LENT      /* the same, for the length of one of ggml's own kernels */
} page_state;

/* One side of a page. */
typedef struct page {
    page_state state;
    bool is_restored;            /* its rows come from saved state, and may have been codes */
    uint64_t written[PAGE / 64]; /* a bit for each row, since it was reopened */
} page;

typedef struct side {
    struct layer *layer;
    int kind; /* KEYS or VALUES */
    uint8_t *rows;
    int64_t row_bytes; /* of all the heads */
    int64_t dim;
    page *pages;         /* of all the streams */
    int64_t *used_pages; /* for each stream; those after them are UNUSED */
} side;

/* A stream is a run of cells that attention sees as a whole: a unified cache, or one sequence. */
typedef struct layer {
    int64_t index; /* in the model */
    int64_t stream_count;
    int64_t stream_pages;
    side sides[SIDES];
    history *history;
    bool is_first; /* of its cache */
    bool has_restored_pages;

    /* Zeros until the first attention has shown the heads. */
    int64_t heads;
    tq_tiled_page *first_page; /* for each head; page p lies p * page_bytes further on */
    uint16_t *balances;
    uint8_t *codes;
    int64_t page_bytes;
    fit fit;
} layer;

/* Runs on the calling thread alone: the threads are ggml's. */
extern tq_context *context;

static inline int64_t page_count(const layer *l) { return l->stream_count * l->stream_pages; }
static inline bool is_compressed(const layer *l) { return l->codes != NULL; }
static inline int64_t page_row_bytes(const side *s) { return PAGE * s->row_bytes; }
static inline uint8_t *rows_of(const side *s, int64_t p) { return s->rows + p * page_row_bytes(s); }
/* The host does the same to every side of a cache. The history follows this one. */
static inline bool is_leading(const side *s) { return s->layer->is_first && s->kind == KEYS; }

static inline tq_tiled_page tiled_page_of(const layer *l, int64_t p, int64_t head) {
    tq_tiled_page tiled = l->first_page[head];
    tiled.data = (uint8_t *)tiled.data + p * l->page_bytes;
    return tiled;
}

/* These give NULL or false when memory runs out. `rows` are the tensors' data. */
layer *create_layer(int64_t index, int64_t streams, int64_t cells, void *const rows[SIDES],
                    const int64_t row_bytes[SIDES]);
bool compress_layer(layer *l, const tq_layer_profile *profile, fit_counts *counts);
void destroy_layer(layer *l);

/* Writes float16 rows of a sealed page, laid out as in the tensor. */
void decode_rows(const side *s, int64_t p, int64_t first, int64_t count, uint8_t *to);
void open_page(side *s, int64_t p);
/* Cells count through all the streams. Afterwards the cell's row may be written in place. */
void open_cell(side *s, int64_t cell);
/* Makes both sides of a page rows, or both codes, and says whether they are codes. */
bool settle_page(layer *l, int64_t p);
/* Forgets all but a stream's first pages, and gives their memory back. */
void keep_pages(layer *l, int64_t stream_index, int64_t kept);
void copy_stream(side *s, int64_t from, int64_t to);

void seal_if_due(side *s, int64_t p);
void seal_due_pages(side *s);
/* Those that restoring had to leave, so that attention finds what it would in the saved cache. */
void seal_restored_pages(layer *l);

/* Before and after a kernel that takes the tensor for plain rows. */
void lend_page(side *s, int64_t p);
void take_page_back(side *s, int64_t p);

#endif
