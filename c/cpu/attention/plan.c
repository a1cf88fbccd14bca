#include "cpu/attention/plan.h"

#include <math.h>

#include "cpu/attention/chunk.h"
#include "cpu/instruction_sets.h"

#define TASKS_PER_THREAD 4 /* with as many, uneven tasks even out */

/* ---- Scratch: a workspace for each thread, then a result for each split ---- */

typedef struct workspace_layout {
    int64_t queries, query_blocks, scores, biases, sums, outputs, bytes;
} workspace_layout;

static int64_t reserve(int64_t *used, int64_t count, size_t item_bytes) {
    const int64_t offset = *used;
    *used += tq_divide_up(count * (int64_t)item_bytes, TQ_CACHE_LINE) * TQ_CACHE_LINE;
    return offset;
}

static workspace_layout lay_out_workspace(const tq_attention_plan *plan) {
    const int64_t rows = plan->chunk_rows;
    const int64_t key_blocks = rows * tq_block_count((int)plan->args->key_dim);
    const int64_t value_blocks = rows * tq_block_count((int)plan->args->value_dim);
    workspace_layout at = {0};
    at.queries = reserve(&at.bytes, key_blocks, sizeof(tq_block_row));
    at.query_blocks = reserve(&at.bytes, TQ_MOST_PLANES * key_blocks, sizeof(tq_query_block));
    at.scores = reserve(&at.bytes, rows, sizeof(tq_score_row));
    at.biases = reserve(&at.bytes, rows, sizeof(tq_score_row));
    at.sums = reserve(&at.bytes, TQ_MOST_PLANES * value_blocks, sizeof(tq_block_row));
    at.outputs = reserve(&at.bytes, rows * plan->args->value_dim, sizeof(float));
    return at;
}

/* A softmax for each row, then the rows' outputs. */
static int64_t split_bytes(const tq_attention_plan *plan) {
    int64_t bytes = 0;
    reserve(&bytes, plan->chunk_rows, sizeof(tq_softmax) + plan->args->value_dim * sizeof(float));
    return bytes;
}

static tq_softmax *split_softmax(const tq_attention_plan *plan, int64_t task) {
    const int64_t workspaces = plan->threads * lay_out_workspace(plan).bytes;
    return (void *)(plan->scratch + workspaces + task * split_bytes(plan));
}

static float *split_outputs(const tq_attention_plan *plan, int64_t task) {
    return (void *)(split_softmax(plan, task) + plan->chunk_rows);
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

tq_attention_plan tq_plan_attention(const tq_attention_args *args, int threads, void *scratch) {
    const int64_t rows = args->query_heads / args->kv_heads * args->query_count;
    tq_attention_plan plan = {.args = args,
                              .threads = threads,
                              .chunk_rows = (int)tq_min(rows, TQ_CHUNK_ROWS),
                              .chunks_per_head = tq_divide_up(rows, TQ_CHUNK_ROWS)};
    plan.chunks = plan.chunks_per_head * args->kv_heads;
    const int64_t for_equal_shares = threads / greatest_common_divisor(plan.chunks, threads);
    const int64_t for_enough_tasks = tq_divide_up((int64_t)TASKS_PER_THREAD * threads, plan.chunks);
    plan.splits = (int)tq_min(for_equal_shares, for_enough_tasks);
    if (scratch) plan.scratch = (uint8_t *)scratch + -(uintptr_t)scratch % TQ_CACHE_LINE;
    return plan;
}

int64_t tq_cpu_attention_scratch(const tq_attention_args *args, int threads) {
    const tq_attention_plan plan = tq_plan_attention(args, threads, NULL);
    const int64_t enough = (int64_t)TASKS_PER_THREAD * threads;
    const bool may_split = threads > 1 && plan.chunks < enough;
    const int64_t splits = may_split ? tq_min(plan.chunks * threads, 2 * enough) : 0;
    return TQ_CACHE_LINE + threads * lay_out_workspace(&plan).bytes + splits * split_bytes(&plan);
}

/* ---- Tasks ---- */

static tq_chunk_row describe_row(const tq_attention_args *args, int64_t head, int64_t query) {
    tq_visibility rule =
        tq_make_visibility(args->query_position, args->causal, args->sliding_window);
    if (args->length) rule = tq_with_length(rule, *args->length, args->query_count);
    return (tq_chunk_row){head, query, rule.query_position + query, tq_reach_of(rule, query)};
}

/* A head's last chunks come first: under a causal mask they are the longest. */
static void describe_chunk(const tq_attention_plan *plan, int64_t index, tq_chunk *chunk) {
    const tq_attention_args *args = plan->args;
    const int64_t group = args->query_heads / args->kv_heads;
    const int64_t first =
        (plan->chunks_per_head - 1 - index % plan->chunks_per_head) * TQ_CHUNK_ROWS;
    chunk->args = args;
    chunk->kv_head = index / plan->chunks_per_head;
    chunk->row_count = (int)tq_min(TQ_CHUNK_ROWS, group * args->query_count - first);
    for (int r = 0; r < chunk->row_count; r++) {
        chunk->rows[r] =
            describe_row(args, chunk->kv_head * group + (first + r) % group, (first + r) / group);
    }
}

static tq_fault check_head_options(const tq_chunk *chunk) {
    const tq_attention_args *args = chunk->args;
    for (int r = 0; r < chunk->row_count; r++) {
        const int64_t head = chunk->rows[r].head;
        if ((args->alibi_slopes && !tq_is_finite(args->alibi_slopes[head])) ||
            (args->mask_scales && !tq_is_finite(args->mask_scales[head])) ||
            (args->sink_logits && !(args->sink_logits[head] < INFINITY))) {
            return tq_make_fault(TQ_FAULT_HEAD_OPTION, head, 0);
        }
    }
    return 0;
}

/* Adds another softmax to `into`, and gives the factors for the two weighted sums. */
static void join(tq_softmax *into, tq_softmax other, float factors[2]) {
    const float largest = fmaxf(into->largest, other.largest);
    factors[0] = into->largest == largest ? 1.0f : expf(into->largest - largest);
    factors[1] = other.largest == largest ? 1.0f : expf(other.largest - largest);
    *into = (tq_softmax){largest, into->total * factors[0] + other.total * factors[1]};
}

static tq_fault finish_row(const tq_chunk *chunk, int r, tq_softmax softmax, float *output) {
    const tq_attention_args *args = chunk->args;
    const tq_chunk_row *row = &chunk->rows[r];
    const int dim = (int)args->value_dim;
    float factors[2] = {1.0f, 1.0f};
    if (args->sink_logits && args->sink_logits[row->head] > -INFINITY) {
        join(&softmax, (tq_softmax){args->sink_logits[row->head], 1.0f}, factors);
    }
    const float factor = softmax.total == 0.0f ? 0.0f : factors[0] / softmax.total;
    for (int c = 0; c < dim; c++) output[c] *= factor;
    if (chunk->kernels->largest_magnitude(output, dim) >= TQ_INFINITY_BITS) {
        return tq_row_fault(chunk, r, TQ_FAULT_OVERFLOW);
    }
    chunk->kernels->store_floats((int)args->output.format, output, dim,
                                 tq_mutable_row_at(&args->output, row->head, row->query));
    if (args->lse) {
        args->lse[row->head * args->query_count + row->query] =
            softmax.largest + logf(softmax.total);
    }
    return 0;
}

static tq_fault run_task(const tq_attention_plan *plan, int64_t task, tq_chunk *chunk) {
    describe_chunk(plan, task / plan->splits, chunk);
    if (plan->splits > 1) chunk->outputs = split_outputs(plan, task);
    tq_fault fault = check_head_options(chunk);
    if (!fault)
        fault = tq_walk_context(chunk, (tq_share){(int)(task % plan->splits), plan->splits});
    for (int r = 0; !fault && r < chunk->row_count; r++) {
        if (plan->splits > 1) {
            split_softmax(plan, task)[r] = chunk->softmax[r];
        } else {
            fault =
                finish_row(chunk, r, chunk->softmax[r], chunk->outputs + r * plan->args->value_dim);
        }
    }
    return fault;
}

/* In phases, the other threads go on to reduce after one has failed. They find empty splits. */
static void empty_splits(const tq_attention_plan *plan, int64_t first_task) {
    for (int64_t task = first_task; task < plan->chunks * plan->splits; task += plan->threads) {
        memset(split_softmax(plan, task), 0, (size_t)split_bytes(plan));
    }
}

tq_fault tq_cpu_attend_partial(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_attention_plan *plan = args;
    const workspace_layout at = lay_out_workspace(plan);
    uint8_t *workspace = plan->scratch + share.index * at.bytes;
    tq_chunk chunk;
    tq_kernels scalar;
    if (tq_min(plan->args->key_dim, plan->args->value_dim) < TQ_LEAST_DIM_FOR_LEVELS) {
        scalar = tq_scalar_kernels();
        kernels = &scalar;
    }
    chunk.kernels = kernels;
    chunk.queries = (void *)(workspace + at.queries);
    chunk.query_blocks = (void *)(workspace + at.query_blocks);
    chunk.scores = (void *)(workspace + at.scores);
    chunk.bias_storage = (void *)(workspace + at.biases);
    chunk.sums = (void *)(workspace + at.sums);
    chunk.outputs = (void *)(workspace + at.outputs);

    for (int64_t turn = share.index;; turn += share.count) {
        const int64_t task = plan->next_task ? atomic_fetch_add(plan->next_task, 1) : turn;
        if (task >= plan->chunks * plan->splits) return 0;
        const tq_fault fault = run_task(plan, task, &chunk);
        if (fault && plan->splits > 1 && !plan->next_task) empty_splits(plan, task);
        if (fault) return fault;
    }
}

static tq_fault reduce_row(const tq_attention_plan *plan, const tq_chunk *chunk, int64_t first_task,
                           int r) {
    const int64_t dim = plan->args->value_dim;
    tq_softmax softmax = split_softmax(plan, first_task)[r];
    float *output = split_outputs(plan, first_task) + r * dim;
    for (int64_t task = first_task + 1; task < first_task + plan->splits; task++) {
        const float *other = split_outputs(plan, task) + r * dim;
        float factors[2];
        join(&softmax, split_softmax(plan, task)[r], factors);
        for (int c = 0; c < dim; c++) output[c] = output[c] * factors[0] + other[c] * factors[1];
    }
    return finish_row(chunk, r, softmax, output);
}

tq_fault tq_cpu_attend_reduce(const tq_kernels *kernels, const void *args, tq_share share) {
    const tq_attention_plan *plan = args;
    if (plan->splits == 1) return 0;
    tq_chunk chunk;
    chunk.kernels = kernels;
    for (int64_t index = share.index; index < plan->chunks; index += share.count) {
        describe_chunk(plan, index, &chunk);
        for (int r = 0; r < chunk.row_count; r++) {
            const tq_fault fault = reduce_row(plan, &chunk, index * plan->splits, r);
            if (fault) return fault;
        }
    }
    return 0;
}
