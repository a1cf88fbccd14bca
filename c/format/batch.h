/* What a GPU kernel is told about sequences in tiled pages. One struct serves three callers, so one
 * set of kernels appends, seals and attends for them all:
 *
 *   caller                     its sequences                        their pages
 *   tq_attend with `tiled`     `first`                              a table of tq_tiled_page
 *   caches                     `first`, or the array `sequences`    likewise
 *   tq_paged_*                 rows of `first`, cut at `starts`     blocks of two pools
 *
 * describe_batch.h fills it in, and sequences.h has the functions with which a kernel reads it. */
#ifndef TQ_FORMAT_BATCH_H
#define TQ_FORMAT_BATCH_H

#include "format/paged.h"
#include "gpu/arguments.h"

/* One step of one sequence. */
typedef struct tq_sequence {
    /* The step's `count` tokens. Appending reads the first two, and attending takes the others. */
    tq_kernel_rows keys;
    tq_kernel_rows values;
    tq_kernel_rows queries;
    tq_kernel_rows output;
    TQ_POINTER(float) lse; /* [query heads][lse_stride] */
    TQ_POINTER(const float) sink_logits;

    /* Where its tokens lie, unless it is in pools. Sink rows are less than 16 MiB apart. */
    tq_kernel_rows sink_keys;
    tq_kernel_rows sink_values;
    TQ_POINTER(const tq_kernel_page) pages;   /* as they are after the step */
    TQ_POINTER(const tq_kernel_page) cooling; /* those of `due`, while they are still exact */

    int64_t position; /* of the step's first token; negative only if it just attends */
    int32_t count;
    int32_t lse_stride;
    int32_t start;     /* the tokens of the sequences before it */
    tq_interval sinks; /* positions in float rows */
    tq_interval tiled; /* positions in pages, which start at tiled.begin */

    /* The pages that this step seals. Later ones are the window. Queries from `first_seal` on see
     * the first sealed, and each TQ_PAGE positions later they see one more. In a table, a page
     * outside `due` may have any formats: being before or after it only says what to expect.
     * There are at most count / TQ_PAGE + 1. */
    tq_interval due;
    int32_t first_seal;
} tq_sequence;

/* tq_paged_pool, with both strides filled in. */
typedef struct tq_kernel_pool {
    TQ_POINTER(uint8_t) data;
    TQ_POINTER(const int32_t) table;
    int64_t block_stride;
    int32_t table_stride;
    int32_t blocks;
} tq_kernel_pool;

/* All zeros outside the paged calls. */
typedef struct tq_pools {
    TQ_POINTER(const int32_t) starts;
    TQ_POINTER(const int32_t) lengths;
    TQ_POINTER(const tq_paged_head) heads;
    TQ_POINTER(const uint16_t) balances;
    tq_kernel_pool pages;
    tq_kernel_pool window;
    tq_paged_rule rule;
    int32_t window_format;
} tq_pools;

typedef struct tq_batch {
    TQ_POINTER(tq_fault) fault;
    tq_sequence first;
    TQ_POINTER(const tq_sequence) sequences;
    TQ_POINTER(const tq_sequence) host_sequences; /* a copy in ordinary memory, or null */
    tq_pools pools;
    int32_t requests;
    int32_t tokens;     /* of all the sequences; in pools, padding included */
    int32_t most_pages; /* that one of them has; in pools, table_width */

    int32_t kv_heads;
    int32_t group; /* query heads for each KV head */
    int32_t key_dim;
    int32_t value_dim;
    uint32_t key_limit; /* as in tq_transfer */
    uint32_t value_limit;
    int32_t causal;
    int32_t sliding_window;
    float scale;
    float softcap;
    tq_kernel_rotation key_rotation;
    tq_kernel_rotation value_rotation;

    /* Only tq_attend has these. */
    tq_kernel_rows mask;
    TQ_POINTER(const float) alibi_slopes;
    TQ_POINTER(const float) mask_scales;
    TQ_POINTER(const int32_t) length;
} tq_batch;

TQ_STATIC_ASSERT(sizeof(tq_sequence) == 272);
TQ_STATIC_ASSERT(sizeof(tq_pools) == 112);

#endif
