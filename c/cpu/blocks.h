/* One block or row at a time, over any table of kernels: the algorithms of docs/format.md. */
#ifndef TQ_CPU_BLOCKS_H
#define TQ_CPU_BLOCKS_H

#include "cpu/kernels.h"
#include "format/faults.h"

/* The plane or planes of one block. */
typedef struct tq_block_planes {
    tq_plane plane;
    tq_plane residual; /* tq3_qjl only */
} tq_block_planes;

tq_block_planes tq_planes_of_block(int format, int dim, const tq_rotation *rotation, int index);

/* Widens the plane's share of a row of floats in `format`, and pads it with zeros. */
void tq_load_block(const tq_kernels *kernels, const tq_plane *plane, int format, const uint8_t *row,
                   float *values);

/* In place, on `rows` of tq_block_row. The result still lacks the plane's gain. */
void tq_rotate(const tq_kernels *kernels, const tq_plane *plane, float *values, int rows,
               bool inverse);

/* A plane before its codes are packed. */
typedef struct tq_coded_plane {
    uint8_t codes[TQ_BLOCK];
    float scale;
} tq_coded_plane;

/* "Quantize" of docs/format.md for one padded block, short of packing. Fills a tq_coded_plane for
 * each of its planes. Gives 0, TQ_FAULT_INPUT or TQ_FAULT_INPUT_RANGE. */
int tq_code_block(const tq_kernels *kernels, const tq_block_planes *block, const float *input,
                  tq_scale scale, tq_coded_plane *coded);

#define TQ_BATCH_ROWS 16 /* the most batch_rows of any kernels */

/* One block of each of up to TQ_BATCH_ROWS rows, as floats with their padding and as stored. */
typedef struct tq_row_batch {
    int count;
    int64_t value_stride; /* in floats */
    int64_t row_stride;
} tq_row_batch;

typedef struct tq_block_fault {
    int kind; /* 0: none */
    int row;
} tq_block_fault;

tq_block_fault tq_encode_blocks(const tq_kernels *kernels, const tq_block_planes *block,
                                tq_row_batch batch, const float *values, tq_scale scale,
                                uint8_t *rows);
tq_block_fault tq_decode_blocks(const tq_kernels *kernels, const tq_block_planes *block,
                                tq_row_batch batch, const uint8_t *rows, float *values);

/* A query that is not finite gets a step of NaN. */
void tq_prepare_query(const tq_kernels *kernels, const tq_plane *plane, const float *values,
                      tq_query_block *query);

/* Whether a plane's floats, or its scale, are finite. */
bool tq_plane_is_finite(const tq_kernels *kernels, const tq_plane *plane, const uint8_t *row);

#endif
