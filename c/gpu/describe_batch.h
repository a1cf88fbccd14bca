/* From the back-end table's arguments to a tq_batch, as in describe.h. A cache describes its
 * own batches. */
#ifndef TQ_GPU_DESCRIBE_BATCH_H
#define TQ_GPU_DESCRIBE_BATCH_H

#include "format/batch.h"
#include "gpu/describe.h"

#define TQ_GPU_STRIDE_LIMIT (1 << 24) /* so that offsets within a stretch take 32 bits */
#define TQ_GPU_MOST_ROWS (1 << 30)    /* tokens times query heads, which kernels count in 32 bits */
#define TQ_LIKELY_WINDOW_PAGES 3      /* at the end of a caller's table */

static inline tq_kernel_pool tq_describe_pool(const tq_paged_pool *pool) {
    const tq_kernel_pool to = {(uint8_t *)pool->data, pool->table, pool->block_stride,
                               (int32_t)pool->table_stride, (int32_t)pool->blocks};
    return to;
}

/* Also serves paged_scratch_bytes, where only the counts of `args` are meant. */
static inline void tq_describe_paged(const tq_paged_plan *plan, const tq_paged_args *args,
                                     tq_batch *to) {
    memset(to, 0, sizeof *to);
    to->first.keys = tq_describe_rows(args->keys);
    to->first.values = tq_describe_rows(args->values);
    to->first.queries = tq_describe_rows(args->queries);
    to->first.output = tq_describe_output(args->output);
    to->first.sink_logits = plan->sink_logits;
    to->pools.starts = args->starts;
    to->pools.lengths = args->lengths;
    to->pools.heads = plan->heads;
    to->pools.balances = plan->balances;
    to->pools.pages = tq_describe_pool(&args->pages);
    to->pools.window = tq_describe_pool(&args->window);
    to->pools.rule = plan->rule;
    to->pools.window_format = (int32_t)plan->window_format;
    to->requests = (int32_t)args->requests;
    to->tokens = (int32_t)args->tokens;
    to->most_pages = (int32_t)args->table_width;
    to->kv_heads = (int32_t)plan->kv_heads;
    to->group = (int32_t)(args->query_heads / plan->kv_heads);
    to->key_dim = (int32_t)plan->key_dim;
    to->value_dim = (int32_t)plan->value_dim;
    to->key_limit = to->value_limit = plan->limit;
    to->causal = 1;
    to->sliding_window = plan->rule.sliding_window;
    to->scale = plan->scale;
    to->softcap = plan->softcap;
    to->key_rotation = to->value_rotation = tq_describe_rotation(plan->rotation);
}

/* The call's `tiled` segment, without its other segments. */
static inline void tq_describe_tiled_attention(const tq_attention_args *args, tq_batch *to) {
    memset(to, 0, sizeof *to);
    to->requests = 1;
    to->tokens = (int32_t)args->query_count;
    to->most_pages = (int32_t)((args->tiled.count + TQ_PAGE - 1) / TQ_PAGE);
    to->kv_heads = (int32_t)args->kv_heads;
    to->group = (int32_t)(args->query_heads / args->kv_heads);
    to->key_dim = (int32_t)args->key_dim;
    to->value_dim = (int32_t)args->value_dim;
    to->causal = args->causal;
    to->sliding_window = (int32_t)args->sliding_window;
    to->scale = args->scale;
    to->softcap = args->softcap;
    to->key_rotation = tq_describe_rotation(args->key_rotation);
    to->value_rotation = tq_describe_rotation(args->value_rotation);
    to->mask = tq_describe_mask(args->mask);
    to->alibi_slopes = args->alibi_slopes;
    to->mask_scales = args->mask_scales;
    to->length = args->length;

    tq_sequence *own = &to->first;
    own->queries = tq_describe_rows(args->queries);
    own->output = tq_describe_output(args->output);
    own->lse = args->lse;
    own->sink_logits = args->sink_logits;
    own->pages = (const tq_kernel_page *)args->tiled.pages;
    own->position = args->query_position;
    own->count = own->lse_stride = to->tokens;
    own->tiled.begin = (int)args->tiled.position;
    own->tiled.end = (int)(args->tiled.position + args->tiled.count);
    if (to->most_pages > TQ_LIKELY_WINDOW_PAGES) {
        own->due.begin = own->due.end = to->most_pages - TQ_LIKELY_WINDOW_PAGES;
    }
}

/* Takes in the call's other segments too, as the sinks, if they are one segment of float rows or
 * none. Returns whether it has. */
static inline bool tq_describe_sinks(const tq_attention_args *args, tq_batch *to) {
    if (args->segment_count != 1) return args->segment_count == 0;
    tq_gpu_segment segment;
    tq_describe_segment(args, 0, &segment);
    const tq_kernel_rows sides[] = {segment.keys, segment.values};
    for (int side = 0; side < TQ_SIDES; side++) {
        const int64_t stride = sides[side].row_stride;
        if (segment.pages || tq_is_quantized(sides[side].format) || stride >= TQ_GPU_STRIDE_LIMIT ||
            stride <= -TQ_GPU_STRIDE_LIMIT) {
            return false;
        }
    }
    to->first.sink_keys = segment.keys;
    to->first.sink_values = segment.values;
    to->first.sinks.begin = segment.position;
    to->first.sinks.end = segment.position + segment.count;
    to->most_pages += (segment.count + TQ_PAGE - 1) / TQ_PAGE;
    return true;
}

#endif
