/* The CPU's operations. Each does one thread's share of a call. One on a batch goes on after a
 * fault, since the other requests are still served. */
#ifndef TQ_CPU_OPERATIONS_H
#define TQ_CPU_OPERATIONS_H

#include <stdatomic.h>

#include "backend/describe.h"
#include "cpu/kernels.h"

#define TQ_UNPACKING_ROWS 2 /* unpacking a block costs as much as serving so many queries */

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

static inline uint8_t *tq_kernel_row_at(const tq_kernel_rows *rows, int64_t head, int64_t row) {
    return rows->data + (head * rows->head_stride + row * rows->row_stride);
}

/* Of two faults the least is reported, so that it does not depend on timing. Either may be 0. */
static inline tq_fault tq_first_fault(tq_fault a, tq_fault b) { return !a || (b && b < a) ? b : a; }

static inline void tq_record_fault(_Atomic tq_fault *word, tq_fault fault) {
    tq_fault held = 0;
    while (fault && !atomic_compare_exchange_weak(word, &held, fault) &&
           tq_first_fault(held, fault) != held) {
    }
}

/* Leaves a request's bad value in its own word, if it has one. Gives what is left for the call. */
static inline tq_fault tq_blame_request(const tq_batch *batch, int request, tq_fault fault) {
    if (!batch->pools.faults || tq_fault_kind(fault) == TQ_FAULT_BLOCK) return fault;
    tq_record_fault((_Atomic tq_fault *)&batch->pools.faults[request], fault);
    return 0;
}

typedef tq_fault tq_operation(const tq_kernels *kernels, const void *args, tq_share share);

typedef struct tq_seal_tiled_job {
    const tq_seal_tiled_args *args;
    int means;
} tq_seal_tiled_job;

tq_operation tq_cpu_quantize;     /* takes tq_codec_args */
tq_operation tq_cpu_dequantize;   /* tq_codec_args */
tq_operation tq_cpu_dot;          /* tq_dot_args */
tq_operation tq_cpu_merge;        /* tq_merge_args */
tq_operation tq_cpu_append;       /* tq_append_args */
tq_operation tq_cpu_seal_tiled;   /* tq_seal_tiled_job */
tq_operation tq_cpu_decode_tiled; /* tq_decode_tiled_args */
tq_operation tq_cpu_append_batch; /* tq_batch, as do the next two */
tq_operation tq_cpu_seal_batch;
tq_operation tq_cpu_decode_batch;

#endif
