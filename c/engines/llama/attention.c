#include "attention.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define LINE 64
#define QUERY_SPACING 32 /* tokens between those that stand for a step */

typedef struct slice_call {
    tq_attention_args args;
    void *scratch;
    int64_t scratch_bytes;
} slice_call;

static size_t whole_lines(int64_t count, size_t item_bytes) {
    return ((size_t)count * item_bytes + LINE - 1) / LINE * LINE;
}

static void *take(char **memory, int64_t count, size_t item_bytes) {
    *memory += whole_lines(count, item_bytes);
    return *memory - whole_lines(count, item_bytes);
}

static int64_t pages_in(const sight *s) { return (s->end - s->first + PAGE - 1) / PAGE; }

static tq_status fail(tq_error *error, tq_status status, const char *message) {
    (void)snprintf(error->message, sizeof error->message, "%s", message);
    return error->status = status;
}

/* The host's mask holds minus the distance, and leaves each head's slope to the kernel. */
static const float *fill_slopes(const attention_node *node, float *slopes) {
    if (node->alibi_bias <= 0) return NULL;
    int64_t power = 1;
    while (2 * power <= node->query_heads) power *= 2;
    for (int64_t head = 0; head < node->query_heads; head++) {
        const float steps = head < power ? (float)(head + 1) : (float)(head - power) + 0.5f;
        slopes[head] = exp2f(-node->alibi_bias / (float)power * steps);
    }
    return slopes;
}

static tq_attention_args describe_slice(const tensor *output, const attention_node *node,
                                        int64_t slice) {
    const tensor *queries = node->queries;
    const size_t queries_at = (size_t)slice * queries->nb[3],
                 output_at = (size_t)slice * output->nb[3];
    return (tq_attention_args){
        .size = sizeof(tq_attention_args),
        .query_heads = node->query_heads,
        .kv_heads = node->kv_heads,
        .query_count = node->tokens,
        .key_dim = node->key_dim,
        .value_dim = node->value_dim,
        .queries = {(char *)queries->data + queries_at,
                    (int64_t)(ggml.nbytes(queries) - queries_at), TQ_FORMAT_F32,
                    (int64_t)queries->nb[1], (int64_t)queries->nb[2]},
        .output = {(char *)output->data + output_at, (int64_t)(ggml.nbytes(output) - output_at),
                   TQ_FORMAT_F32, (int64_t)output->nb[2], (int64_t)output->nb[1]},
        .scale = node->scale,
        .softcap = node->softcap,
        .sink_logits = node->sinks ? node->sinks->data : NULL};
}

static tq_rows exact_rows(const side *s, int64_t p) {
    return (tq_rows){rows_of(s, p), (page_count(s->layer) - p) * page_row_bytes(s), TQ_FORMAT_F16,
                     s->row_bytes, s->dim * 2};
}

/* Sealed pages go into the table, and each run of the others becomes a segment. */
static void list_pages(layer *l, int64_t first_page, const sight *s, char **memory,
                       tq_attention_args *args) {
    tq_segment *segments = take(memory, pages_in(s), sizeof *segments), *run = NULL;
    tq_tiled_page *table = take(memory, pages_in(s) * l->heads, sizeof *table);
    args->segments = segments;
    args->tiled.pages = table;
    for (int64_t i = 0; i < pages_in(s); i++) {
        const int64_t p = first_page + i, left = s->end - s->first - i * PAGE;
        const int64_t count = left < PAGE ? left : PAGE;
        const bool is_sealed = settle_page(l, p);
        for (int64_t head = 0; head < l->heads; head++) {
            table[i * l->heads + head] = is_sealed ? tiled_page_of(l, p, head) : (tq_tiled_page){0};
        }
        if (is_sealed) {
            args->tiled.count = i * PAGE + count;
            run = NULL;
        } else if (run) {
            run->count += count;
        } else {
            run = &segments[args->segment_count++];
            *run = (tq_segment){i * PAGE, count, exact_rows(&l->sides[KEYS], p),
                                exact_rows(&l->sides[VALUES], p)};
        }
    }
}

typedef struct step_sights {
    const attention_node *node;
    const sight *sights;
    int64_t stream_cells;
} step_sights;

/* The slices divide the step's tokens in order. */
static bool token_sees(const void *user, int64_t token, int64_t cell) {
    const step_sights *step = user;
    const int64_t slice = token / step->node->tokens;
    return slice < step->node->slices &&
           sees(&step->sights[slice], token % step->node->tokens, cell % step->stream_cells);
}

static void sample_queries(const attention_node *node, fit *f) {
    const int64_t group = node->query_heads / node->kv_heads;
    const size_t *strides = node->queries->nb;
    for (int64_t token = node->tokens - 1; token >= 0; token -= QUERY_SPACING) {
        for (int64_t head = 0; head < node->query_heads; head++) {
            const char *query =
                (const char *)node->queries->data + head * strides[2] + token * strides[1];
            note_query(f, head / group, (const float *)query, node->scale);
        }
        f->queries += group;
    }
}

static void learn_from(const attention_node *node, const sight *sights, layer *l) {
    for (int64_t slice = 0; slice < node->slices; slice++) {
        keep_pages(l, stream_of_slice(node, slice), (node->cells + PAGE - 1) / PAGE);
    }
    link_step(l->history, token_sees, &(step_sights){node, sights, l->stream_pages * PAGE});
    sample_queries(node, &l->fit);
}

static bool reserve(attention_calls *calls, const attention_node *node, const sight *sights,
                    int64_t scratch_bytes) {
    size_t bytes = whole_lines(node->slices, sizeof(slice_call)) +
                   whole_lines(node->query_heads, sizeof(float));
    for (int64_t slice = 0; slice < node->slices; slice++) {
        const int64_t pages = pages_in(&sights[slice]);
        bytes += whole_lines(pages, sizeof(tq_segment)) + whole_lines(scratch_bytes, 1) +
                 whole_lines(pages * node->kv_heads, sizeof(tq_tiled_page));
    }
    if (bytes > calls->bytes) {
        free(calls->memory);
        calls->memory = aligned_alloc(LINE, bytes);
        calls->bytes = calls->memory ? bytes : 0;
    }
    return calls->memory != NULL;
}

tq_status prepare_attention(attention_calls *calls, const tensor *node, layer *l,
                            const sight *sights, int threads, tq_error *error) {
    const attention_node attention = read_attention(node);
    const tq_attention_args shape = describe_slice(node, &attention, 0);
    const tq_launch launch = {
        .size = sizeof launch, .phase = TQ_PHASE_PARTIAL, .thread_count = threads};
    int64_t scratch_bytes;
    const tq_status status =
        tq_attention_scratch_bytes(context, &shape, &launch, &scratch_bytes, error);
    if (status != TQ_OK) return status;
    if (!sights || !reserve(calls, &attention, sights, scratch_bytes)) {
        return fail(error, TQ_ERROR_MEMORY, "out of memory");
    }

    learn_from(&attention, sights, l);
    char *memory = calls->memory;
    calls->slices = take(&memory, attention.slices, sizeof *calls->slices);
    calls->slice_count = attention.slices;
    const float *slopes =
        fill_slopes(&attention, take(&memory, attention.query_heads, sizeof *slopes));
    for (int64_t slice = 0; slice < attention.slices; slice++) {
        const sight *s = &sights[slice];
        if (s->end > attention.cells)
            return fail(error, TQ_ERROR_VALUE, "a row table leads out of the cache");
        const int64_t stream_index = stream_of_slice(&attention, slice);

        slice_call *call = &calls->slices[slice];
        *call = (slice_call){describe_slice(node, &attention, slice),
                             take(&memory, scratch_bytes, 1), scratch_bytes};
        call->args.causal = s->is_causal;
        call->args.query_position = s->is_causal ? s->query_position : 0;
        call->args.mask = s->mask;
        call->args.mask_scales = s->is_causal ? NULL : slopes;
        list_pages(l, stream_index * l->stream_pages + s->first / PAGE, s, &memory, &call->args);
    }
    return TQ_OK;
}

tq_status run_attention(const attention_calls *calls, tq_phase phase, int thread, int threads,
                        tq_error *error) {
    tq_status status = TQ_OK;
    for (int64_t slice = 0; status == TQ_OK && slice < calls->slice_count; slice++) {
        const slice_call *call = &calls->slices[slice];
        const tq_launch launch = {.size = sizeof launch,
                                  .scratch = call->scratch,
                                  .scratch_bytes = call->scratch_bytes,
                                  .phase = phase,
                                  .thread_index = thread,
                                  .thread_count = threads};
        status = tq_attend(context, &call->args, &launch, error);
    }
    return status;
}
