/* The CPU's operations. Each does one thread's share of a call, and stops at the first fault. */
#ifndef TQ_CPU_OPERATIONS_H
#define TQ_CPU_OPERATIONS_H

#include "backend/backend.h"
#include "cpu/kernels.h"

typedef struct tq_share {
    int index;
    int count;
} tq_share;

typedef struct tq_range {
    int64_t begin;
    int64_t end;
} tq_range;

/* The share's part of `items`. */
static inline tq_range tq_share_of(tq_share share, int64_t items) {
    return (tq_range){items * share.index / share.count, items * (share.index + 1) / share.count};
}

static inline int64_t tq_divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline const uint8_t *tq_row_at(const tq_rows *rows, int64_t head, int64_t row) {
    return (const uint8_t *)rows->data + (head * rows->head_stride + row * rows->row_stride);
}

static inline uint8_t *tq_mutable_row_at(const tq_mutable_rows *rows, int64_t head, int64_t row) {
    return (uint8_t *)rows->data + (head * rows->head_stride + row * rows->row_stride);
}

typedef tq_fault tq_operation(const tq_kernels *kernels, const void *args, tq_share share);

typedef struct tq_seal_job {
    const tq_seal_args *args;
    int64_t slot_bytes;
} tq_seal_job;

typedef struct tq_seal_tiled_job {
    const tq_seal_tiled_args *args;
    bool keeps_means;
} tq_seal_tiled_job;

tq_operation tq_cpu_quantize;     /* takes tq_codec_args */
tq_operation tq_cpu_dequantize;   /* tq_codec_args */
tq_operation tq_cpu_dot;          /* tq_dot_args */
tq_operation tq_cpu_merge;        /* tq_merge_args */
tq_operation tq_cpu_append;       /* tq_append_args */
tq_operation tq_cpu_seal;         /* tq_seal_job */
tq_operation tq_cpu_seal_tiled;   /* tq_seal_tiled_job */
tq_operation tq_cpu_decode_tiled; /* tq_decode_tiled_args */

#endif
