/* Runs the operations on the context's threads, or as one thread's phase. */
#include "cpu/backend.h"

#include "backend/allocate.h"
#include "cpu/attention/plan.h"
#include "platform/float_mode.h"

/* Work is estimated in nanoseconds. Waking a thread pays only if it gets this much. */
#define WORK_PER_THREAD 4e4
#define CODEC_WORK 1.0    /* for a value */
#define PRODUCT_WORK 0.02 /* for a multiplication */

typedef struct cpu {
    tq_kernels kernels;
    int threads;
    tq_allocator allocator;
    tq_parallel_for parallel_for;
    tq_status (*report_fault)(tq_fault fault, tq_error *error);
} cpu;

typedef struct job {
    const tq_kernels *kernels;
    tq_operation *operation;
    const void *args;
    int shares;
    _Atomic tq_fault fault;
} job;

static void run_share(void *argument, int32_t index) {
    job *work = argument;
    const tq_float_mode mode = tq_enter_float_mode();
    const tq_fault fault =
        work->operation(work->kernels, work->args, (tq_share){index, work->shares});
    tq_leave_float_mode(mode);
    tq_record_fault(&work->fault, fault);
}

static int most_threads(const cpu *self, const tq_launch *launch) {
    if (launch->phase != TQ_PHASE_ALL) return launch->thread_count;
    return launch->thread_count ? (int)tq_min(launch->thread_count, self->threads) : self->threads;
}

static int threads_for(const cpu *self, const tq_launch *launch, double work) {
    const int most = most_threads(self, launch);
    if (launch->phase != TQ_PHASE_ALL || work >= most * WORK_PER_THREAD) return most;
    return (int)tq_max((int64_t)(work / WORK_PER_THREAD), 1);
}

static tq_status run_phase(const cpu *self, const tq_launch *launch, int threads,
                           tq_operation *operation, const void *args, tq_error *error) {
    job work = {&self->kernels, operation, args, threads, 0};
    if (launch->phase != TQ_PHASE_ALL) {
        run_share(&work, launch->thread_index);
    } else if (threads == 1) {
        run_share(&work, 0);
    } else {
        self->parallel_for.run(self->parallel_for.user, run_share, &work, threads);
    }
    return self->report_fault(work.fault, error);
}

/* For operations that have nothing to reduce. */
static tq_status run(const cpu *self, const tq_launch *launch, double work, tq_operation *operation,
                     const void *args, tq_error *error) {
    if (launch->phase == TQ_PHASE_REDUCE) return TQ_OK;
    return run_phase(self, launch, threads_for(self, launch, work), operation, args, error);
}

static tq_status quantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                          tq_error *error) {
    const double work = CODEC_WORK * (double)(args->count * args->dim);
    return run(device, launch, work, tq_cpu_quantize, args, error);
}

static tq_status dequantize(void *device, const tq_codec_args *args, const tq_launch *launch,
                            tq_error *error) {
    const double work = CODEC_WORK * (double)(args->count * args->dim);
    return run(device, launch, work, tq_cpu_dequantize, args, error);
}

static tq_status dot(void *device, const tq_dot_args *args, const tq_launch *launch,
                     tq_error *error) {
    const double work = PRODUCT_WORK * (double)(args->key_count * args->dim) *
                        (double)(args->query_count + TQ_UNPACKING_ROWS);
    return run(device, launch, work, tq_cpu_dot, args, error);
}

static tq_status merge(void *device, const tq_merge_args *args, const tq_launch *launch,
                       tq_error *error) {
    const double work = CODEC_WORK * (double)(args->count * args->dim);
    return run(device, launch, work, tq_cpu_merge, args, error);
}

static tq_status append(void *device, const tq_append_args *args, const tq_launch *launch,
                        tq_error *error) {
    const tq_transfer *keys = &args->transfers[0];
    const double work = CODEC_WORK * (double)(keys->heads * keys->count * keys->dim);
    return run(device, launch, work, tq_cpu_append, args, error);
}

static tq_status seal_tiled(void *device, const tq_seal_tiled_args *args, int means,
                            const tq_launch *launch, tq_error *error) {
    const tq_seal_tiled_job rows = {args, means};
    const int64_t values = args->kv_heads * args->count * (args->key_dim + args->value_dim);
    return run(device, launch, 2 * CODEC_WORK * (double)values, tq_cpu_seal_tiled, &rows, error);
}

static tq_status decode_tiled(void *device, const tq_decode_tiled_args *args,
                              const tq_launch *launch, tq_error *error) {
    const int64_t values = args->kv_heads * args->count * (args->key_dim + args->value_dim);
    return run(device, launch, CODEC_WORK * (double)values, tq_cpu_decode_tiled, args, error);
}

static int64_t batch_scratch_bytes(void *device, const tq_batch *batch, const tq_launch *launch) {
    return tq_cpu_attention_scratch(batch, most_threads(device, launch));
}

static int64_t attention_scratch_bytes(void *device, const tq_attention_args *args,
                                       const tq_launch *launch) {
    tq_batch shape;
    tq_describe_attention_shape(args, &shape);
    return batch_scratch_bytes(device, &shape, launch);
}

static tq_status run_attention(const cpu *self, tq_attention_plan plan, const tq_launch *launch,
                               tq_error *error) {
    const tq_batch *batch = plan.batch;
    if ((int64_t)batch->tokens * batch->group > TQ_MOST_BATCH_ROWS) {
        return TQ_FAIL(error, TQ_ERROR_UNSUPPORTED, "the call has too many queries; split it");
    }
    tq_weigh_attention(&plan);
    const double products =
        (double)plan.work * TQ_PAGE * batch->kv_heads * (batch->key_dim + batch->value_dim);
    tq_plan_attention(&plan, threads_for(self, launch, PRODUCT_WORK * products), launch->scratch);
    if (launch->phase != TQ_PHASE_ALL) {
        tq_operation *phase =
            launch->phase == TQ_PHASE_PARTIAL ? tq_cpu_attend_partial : tq_cpu_attend_reduce;
        return run_phase(self, launch, plan.threads, phase, &plan, error);
    }
    _Atomic int64_t next_task = 0;
    plan.next_task = &next_task;
    TQ_TRY(run_phase(self, launch, plan.threads, tq_cpu_attend_partial, &plan, error));
    if (plan.results == 0) return TQ_OK;
    const int64_t partial_values = plan.results * plan.chunk_rows * batch->value_dim;
    return run(self, launch, CODEC_WORK * (double)partial_values, tq_cpu_attend_reduce, &plan,
               error);
}

static tq_status attend(void *device, const tq_attention_args *args, const tq_launch *launch,
                        tq_error *error) {
    tq_batch batch;
    tq_describe_attention_batch(args, args->tiled, &batch);
    return run_attention(device, (tq_attention_plan){&batch, args->segments, args->segment_count},
                         launch, error);
}

static int64_t count_due_pages(const tq_batch *batch) {
    int64_t pages = 0;
    for (int request = 0; request < batch->requests; request++) {
        const tq_interval due = tq_sequence_of(batch, request).due;
        pages += due.end - due.begin;
    }
    return pages;
}

static tq_status run_batch(void *device, tq_batch_operation operation, const tq_batch *batch,
                           const tq_launch *launch, tq_error *error) {
    const double token_work = CODEC_WORK * batch->kv_heads * (batch->key_dim + batch->value_dim);
    switch (operation) {
    case TQ_BATCH_APPEND:
        return run(device, launch, token_work / 2 * batch->tokens, tq_cpu_append_batch, batch,
                   error);
    case TQ_BATCH_SEAL:
        return run(device, launch, 2 * token_work * TQ_PAGE * (double)count_due_pages(batch),
                   tq_cpu_seal_batch, batch, error);
    case TQ_BATCH_DECODE:
        return run(device, launch, token_work * (batch->decoded.end - batch->decoded.begin),
                   tq_cpu_decode_batch, batch, error);
    default: return run_attention(device, (tq_attention_plan){batch}, launch, error);
    }
}

static tq_status open_cpu(const tq_context_options *options,
                          tq_status (*report_fault)(tq_fault fault, tq_error *error), void **device,
                          tq_error *error) {
    cpu self = {.threads = options->threads,
                .allocator = options->allocator,
                .parallel_for = options->parallel_for,
                .report_fault = report_fault};
    TQ_TRY(tq_choose_kernels(options->backend, &self.kernels, error));
    TQ_TRY(tq_allocate_from(&self.allocator, sizeof self, device, error));
    *(cpu *)*device = self;
    return TQ_OK;
}

static tq_status allocate(void *device, int64_t bytes, void **memory, tq_error *error) {
    const cpu *self = device;
    return tq_allocate_from(&self->allocator, bytes, memory, error);
}

static void release(void *device, void *memory, int64_t bytes) {
    const cpu *self = device;
    self->allocator.release(self->allocator.user, memory, (size_t)bytes);
}

static void close_cpu(void *device) { release(device, device, sizeof(cpu)); }

static const char *device_name(void *device) {
    (void)device;
    return "CPU";
}

static tq_status synchronize(void *device, void *stream, tq_error *error) {
    (void)device;
    (void)stream;
    (void)error;
    return TQ_OK;
}

static tq_status copy(void *device, void *to, const void *from, int64_t bytes, tq_copy_kind kind,
                      void *stream, tq_error *error) {
    (void)kind;
    memmove(to, from, (size_t)bytes);
    return synchronize(device, stream, error);
}

const tq_backend *tq_cpu_backend(void) {
    static const tq_backend backend = {.version = TQ_BACKEND_VERSION,
                                       .formats = TQ_ALL_FORMATS,
                                       .rotations =
                                           1 << TQ_ROTATION_HADAMARD | 1 << TQ_ROTATION_DENSE,
                                       .open = open_cpu,
                                       .close = close_cpu,
                                       .device_name = device_name,
                                       .allocate = allocate,
                                       .release = release,
                                       .copy = copy,
                                       .synchronize = synchronize,
                                       .quantize = quantize,
                                       .dequantize = dequantize,
                                       .dot = dot,
                                       .attention_scratch_bytes = attention_scratch_bytes,
                                       .attend = attend,
                                       .merge = merge,
                                       .append = append,
                                       .seal_tiled = seal_tiled,
                                       .decode_tiled = decode_tiled,
                                       .batch_scratch_bytes = batch_scratch_bytes,
                                       .batch = run_batch};
    return &backend;
}
