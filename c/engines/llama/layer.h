/* One layer of llama.cpp's cache: a tensor of keys and one of values, with a row for each cell.
 *
 * The host chooses a token's cell, and never says when one is freed. So we see only cells, in pages
 * of TQ_PAGE_TOKENS. Recent pages lie in the tensors' own memory, where ggml's kernels write them.
 * The others are sealed into tiled pages, and their rows' memory is given back. */
#ifndef PLUGIN_LAYER_H
#define PLUGIN_LAYER_H

#include <turboquant.h>

#define PAGE TQ_PAGE_TOKENS
#define HOT_WINDOW 256 /* a page is due once this many other cells have been written after it */

enum { KEYS, VALUES, SIDES };

typedef enum page_state {
    UNUSED,   /* rows of zeros */
    EXACT,    /* rows */
    SEALED,   /* codes */
    REOPENED, /* rows, decoded and since written to, and the codes that they came from */
    LENT      /* the same, for the length of one of ggml's own kernels */
} page_state;

typedef struct row_set {
    uint64_t words[PAGE / 64];
} row_set;

/* One side of a page. */
typedef struct page {
    page_state state;
    bool is_restored;   /* its rows come from saved state, and may have been codes before */
    row_set written;    /* since it was opened. Only the first write moves the clock on, so that
                           rejected drafts do not shorten the hot window. */
    row_set sinks;      /* the keys' side alone: the first tokens of sequences keep a page exact */
    int64_t written_at; /* by its stream's clock */
} page;

/* A run of cells that attention sees as a whole: all of a unified cache, or else one sequence's. */
typedef struct stream {
    int64_t clock;      /* counts written cells */
    int64_t used_pages; /* those after them are UNUSED */
} stream;

typedef struct side {
    struct layer *layer;
    int kind; /* KEYS or VALUES */
    uint8_t *rows;
    int64_t row_bytes; /* of all the heads */
    int64_t dim;
    page *pages; /* of all the streams */
    stream *streams;
} side;

typedef struct layer {
    int64_t index; /* in the model */
    int64_t stream_count;
    int64_t stream_pages;
    side sides[SIDES];
    bool is_restoring_keys;

    /* Zeros until the first attention has shown the heads. */
    int64_t heads;
    tq_tiled_page *first_page; /* for each head; page p lies p * page_bytes further on */
    uint16_t *balances;
    uint8_t *codes;
    int64_t page_bytes;
} layer;

/* Runs on the calling thread alone: the threads are ggml's. */
extern tq_context *context;

static inline int64_t page_count(const layer *l) { return l->stream_count * l->stream_pages; }
static inline bool is_compressed(const layer *l) { return l->codes != NULL; }
static inline int64_t page_row_bytes(const side *s) { return PAGE * s->row_bytes; }
static inline uint8_t *rows_of(const side *s, int64_t p) { return s->rows + p * page_row_bytes(s); }

static inline tq_tiled_page tiled_page_of(const layer *l, int64_t p, int64_t head) {
    tq_tiled_page tiled = l->first_page[head];
    tiled.data = (uint8_t *)tiled.data + p * l->page_bytes;
    return tiled;
}

/* These give NULL or false when memory runs out. `rows` are the tensors' data. */
layer *create_layer(int64_t index, int64_t streams, int64_t cells, void *const rows[SIDES],
                    const int64_t row_bytes[SIDES]);
bool compress_layer(layer *l, const tq_layer_profile *profile);
void destroy_layer(layer *l);

/* What the layer takes with every cell filled, a sequence to a stream. */
int64_t bytes_when_full(const layer *l);

/* Cells count through all the streams. Afterwards the cell's row may be written in place. */
void open_cell(side *s, int64_t cell);
void mark_sink(layer *l, int64_t cell);
/* Makes both sides of a page rows, or both codes, and says whether they are codes. */
bool settle_page(layer *l, int64_t p);
/* Forgets all but a stream's first pages, and gives their memory back. */
void keep_pages(layer *l, int64_t stream_index, int64_t kept);
void seal_due_pages(side *s);

/* Before and after a kernel that takes the tensor for plain rows. */
void lend_page(side *s, int64_t p);
void take_page_back(side *s, int64_t p);

/* Saved state, as bytes of the tensor. With no `from`, `filler` is written. */
void read_bytes(side *s, int64_t offset, int64_t bytes, uint8_t *to);
void write_bytes(side *s, int64_t offset, int64_t bytes, const uint8_t *from, uint8_t filler);
void copy_stream(side *s, int64_t from, int64_t to);

#endif
