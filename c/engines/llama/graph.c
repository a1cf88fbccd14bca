#include "graph.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "buffer.h"
#include "measure.h"
#include "report.h"

#define TENSORS_FOR_A_STEP 5 /* of ours, at most */

/* What our nodes do about one of the host's, for one side or layer. */
typedef struct step {
    struct run *run;
    int index; /* of the host's node */
    tensor *node;
    side *lent;
    int64_t first_page, end_page; /* that are lent */
    layer *attended;
    struct step *mask_reader; /* the first step with the same mask, which holds the sights */
    sight *sights;
} step;

typedef struct run {
    host_graph *original, *graph;
    host_context *memory;
    engine *engine;
    step *steps;
    int step_count;
    int outputs_index;
    atomic_int next_to_seal;
    atomic_bool has_failed; /* a node cannot return an error */
} run;

/* ---- Our nodes ---- */

static void check(const step *s, tq_status status, const tq_error *error) {
    if (status == TQ_OK || atomic_exchange(&s->run->has_failed, true)) return;
    report("layer %" PRId64 ": %s", s->attended->index, error->message);
}

static void prepare(tensor *node, int thread, int threads, void *argument) {
    (void)node;
    step *s = argument, *reader = s->mask_reader;
    if (thread > 0 || s->run->has_failed) return;
    if (!reader->sights) {
        const attention_node attention = read_attention(s->node);
        reader->sights = read_masks(&attention);
    }
    tq_error error;
    check(s,
          prepare_attention(&s->run->engine->calls, s->node, s->attended, reader->sights, threads,
                            &error),
          &error);
}

static void attend(tensor *node, int thread, int threads, void *argument) {
    (void)node;
    const step *s = argument;
    tq_error error;
    if (s->run->has_failed) return;
    check(s, run_attention(&s->run->engine->calls, TQ_PHASE_PARTIAL, thread, threads, &error),
          &error);
}

static void reduce(tensor *node, int thread, int threads, void *argument) {
    (void)node;
    const step *s = argument;
    tq_error error;
    if (!s->run->has_failed) {
        check(s, run_attention(&s->run->engine->calls, TQ_PHASE_REDUCE, thread, threads, &error),
              &error);
    } else if (thread == 0) {
        memset(s->node->data, 0, ggml.nbytes(s->node)); /* the rest of the graph still runs */
    }
}

static void measure(tensor *node, int thread, int threads, void *argument) {
    (void)node, (void)threads;
    const step *s = argument;
    tq_error error;
    if (thread == 0) check(s, measure_attention(s->run->original, s->index, &error), &error);
}

static void lend(tensor *node, int thread, int threads, void *argument) {
    (void)node;
    const step *s = argument;
    for (int64_t p = s->first_page + thread; p < s->end_page; p += threads) lend_page(s->lent, p);
}

static void take_back(tensor *node, int thread, int threads, void *argument) {
    (void)node;
    const step *s = argument;
    for (int64_t p = s->first_page + thread; p < s->end_page; p += threads)
        take_page_back(s->lent, p);
}

static bool is_first_to_attend(const step *s) {
    for (const step *earlier = s->run->steps; earlier < s; earlier++) {
        if (earlier->attended == s->attended) return false;
    }
    return s->attended != NULL;
}

/* Only a layer that has attended has all the rows that the history knows of. */
static void seal(tensor *node, int thread, int threads, void *argument) {
    (void)node, (void)thread, (void)threads;
    run *r = argument;
    for (int item; !r->has_failed && (item = r->next_to_seal++) < SIDES * r->step_count;) {
        const step *s = &r->steps[item / SIDES];
        if (is_first_to_attend(s)) seal_due_pages(&s->attended->sides[item % SIDES]);
    }
}

/* It may come in a later part of the host's graph than attention. */
static void note_outputs(tensor *node, int thread, int threads, void *argument) {
    (void)node, (void)threads;
    const step *s = argument;
    const tensor *outputs = s->node->src[1];
    engine *e = s->run->engine;
    while (thread == 0 && e->stepping_count > 0) {
        end_step(e->stepping[--e->stepping_count], outputs->data, outputs->ne[0]);
    }
}

/* ---- Making our graph ---- */

static step *add_step(run *r, int index) {
    step *added = &r->steps[r->step_count++];
    *added = (step){.run = r, .index = index, .node = r->original->nodes[index]};
    return added;
}

/* One of a node's flags says whether it is computed. Ours follow the node that they serve. */
static void add_kernel(run *r, host_kernel kernel, void *argument, int32_t flags) {
    tensor *node = ggml.custom_4d(r->memory, HOST_F32, 1, 1, 1, 1, NULL, 0, kernel,
                                  HOST_ALL_THREADS, argument);
    node->flags = flags;
    ggml.graph_add_node(r->graph, node);
}

static bool share_a_mask(const step *one, const step *other) {
    const attention_node a = read_attention(one->node), b = read_attention(other->node);
    return a.mask == b.mask && a.table == b.table && a.slices == b.slices && a.tokens == b.tokens &&
           a.cells == b.cells;
}

static step *first_with_same_mask(step *s) {
    for (step *earlier = s->run->steps; earlier < s; earlier++) {
        if (earlier->attended && share_a_mask(earlier, s)) return earlier;
    }
    return s;
}

static bool add_attention(run *r, int index, layer *l) {
    step *s = add_step(r, index);
    s->attended = l;
    widths *w = widths_for(read_attention(s->node).keys);
    if (w->is_measuring) {
        add_kernel(r, measure, s, s->node->flags);
        ggml.graph_add_node(r->graph, s->node);
        return true;
    }
    if (!is_compressed(l) && !apply_widths(w, l, r->original, s->node)) return false;
    seal_restored_pages(l);
    s->mask_reader = first_with_same_mask(s);
    add_kernel(r, prepare, s, s->node->flags);
    add_kernel(r, attend, s, s->node->flags);
    add_kernel(r, reduce, s, s->node->flags);
    return true;
}

static bool begin_step_of(engine *e, history *h, const tensor *cells) {
    bool is_listed = false;
    for (int i = 0; i < e->stepping_count; i++) is_listed |= e->stepping[i] == h;
    if (!is_listed && e->stepping_count < MOST_CACHES) e->stepping[e->stepping_count++] = h;
    return begin_step(h, cells->data, cells->ne[0]) || report("out of memory");
}

/* ggml's own kernel then writes the rows. */
static bool add_write(run *r, tensor *node, side *s) {
    const tensor *cells = node->src[1];
    for (int64_t i = 0; i < cells->ne[0]; i++) {
        const int64_t cell = ((const int64_t *)cells->data)[i];
        if (cell < 0 || cell >= node->ne[1])
            return report("cell %" PRId64 " is not in the cache", cell);
        open_cell(s, cell);
    }
    ggml.graph_add_node(r->graph, node);
    return !is_leading(s) || begin_step_of(r->engine, s->layer->history, cells);
}

static step *add_loan(run *r, int index, side *lent, int64_t first_cell, int64_t end_cell) {
    step *s = add_step(r, index);
    s->lent = lent;
    s->first_page = first_cell / PAGE;
    s->end_page = (end_cell + PAGE - 1) / PAGE;
    add_kernel(r, lend, s, s->node->flags);
    return s;
}

static tensor *part_of(run *r, const tensor *whole, int axis, int64_t first, int64_t end) {
    tensor *part = ggml.custom_4d(r->memory, HOST_F32, 1, 1, 1, 1, NULL, 0, NULL, 1, NULL);
    *part = *whole;
    part->data = (char *)whole->data + first * whole->nb[axis];
    part->ne[axis] = end - first;
    return part;
}

/* The host would turn every cell of every stream, most of them by nothing. */
static void add_shift(run *r, int index, side *keys) {
    const tensor *node = r->original->nodes[index];
    const int32_t *shifts = node->src[1]->data;
    const int64_t stream_cells = keys->layer->stream_pages * PAGE;
    for (int64_t start = 0; start < node->ne[2]; start += stream_cells) {
        int64_t first = start, end = start + stream_cells;
        while (first < end && shifts[first] == 0) first++;
        while (first < end && shifts[end - 1] == 0) end--;
        if (first == end) continue;
        tensor *part = part_of(r, node, 2, first, end);
        part->src[0] = part_of(r, node->src[0], 2, first, end);
        part->src[1] = part_of(r, node->src[1], 0, first, end);
        step *loan = add_loan(r, index, keys, first, end);
        ggml.graph_add_node(r->graph, part);
        add_kernel(r, take_back, loan, node->flags);
    }
}

/* Only one layer at a time is decoded. */
static void add_other(run *r, int index) {
    tensor *node = r->original->nodes[index];
    side *sides[HOST_SOURCES + 1];
    const int count = sides_touched_by(node, sides), first = r->step_count;
    for (int i = 0; i < count; i++) {
        const layer *l = sides[i]->layer;
        if (is_compressed(l)) add_loan(r, index, sides[i], 0, page_count(l) * PAGE);
    }
    ggml.graph_add_node(r->graph, node);
    for (int i = first; i < r->step_count; i++) add_kernel(r, take_back, &r->steps[i], node->flags);
}

static bool writes_a_cache(const tensor *node) {
    int kind;
    return node->op == host.write && cache_layer_of(node, &kind) >= 0;
}

/* Flags that leave the cache uncompressed must not pass for a success. */
static bool check_write(const tensor *node) {
    if (!is_in_our_memory(node)) {
        return report("%s is not on the plug-in's device: pass -ngl 999, and drop -nkvo",
                      owner_of(node)->name);
    }
    const bool is_transposed = side_of(node) && node->ne[0] == 1;
    return !is_transposed || !widths_for(node)->profile ||
           report("the plug-in needs flash attention: pass -fa on, or -fa 1 to llama-bench");
}

static bool add_node(run *r, int index) {
    tensor *node = r->original->nodes[index];
    if (writes_a_cache(node) && !check_write(node)) return false;
    if (index == r->outputs_index) add_kernel(r, note_outputs, add_step(r, index), node->flags);
    side *written = side_written_by(node);
    if (written) return add_write(r, node, written);
    layer *attended = layer_attended_by(node);
    if (attended) return add_attention(r, index, attended);
    side *shifted = side_shifted_by(node);
    if (shifted) {
        add_shift(r, index, shifted);
    } else {
        add_other(r, index);
    }
    return true;
}

static bool add_nodes(run *r) {
    const int nodes = r->original->n_nodes;
    int32_t flags = 0;
    r->outputs_index = find_choice_of_outputs(r->original);
    for (int index = 0; index < nodes; index++) {
        if (!add_node(r, index)) return false;
    }
    for (int i = 0; i < r->step_count; i++) flags |= r->steps[i].node->flags;
    if (r->step_count > 0) add_kernel(r, seal, r, flags);
    for (int index = 0; index < nodes; index++) {
        const tensor *node = r->original->nodes[index];
        if (writes_a_cache(node)) announce_cache(node);
    }
    return true;
}

static size_t most_steps(host_graph *graph) {
    size_t steps = 2; /* for the outputs, and for sealing */
    side *sides[HOST_SOURCES + 1];
    for (int index = 0; index < graph->n_nodes; index++) {
        const tensor *node = graph->nodes[index];
        const side *shifted = side_shifted_by(node);
        steps += (size_t)(shifted ? shifted->layer->stream_count : sides_touched_by(node, sides));
    }
    return steps;
}

/* An empty graph that knows how often the original uses each node: without that, ggml fuses none.
 * Its list of nodes follows the struct, which shows how long that is. */
static host_graph *graph_like(const host_graph *original, host_context *memory, size_t nodes) {
    host_graph *graph = ggml.new_graph_custom(memory, nodes, false);
    const size_t bytes = (size_t)((char *)graph->nodes - (char *)graph);
    memcpy(graph + 1, original + 1, bytes - sizeof *graph);
    return graph;
}

enum ggml_status run_graph(engine *e, host_graph *graph) {
    const size_t steps = most_steps(graph), own_nodes = TENSORS_FOR_A_STEP * steps;
    const size_t nodes = (size_t)graph->n_nodes + own_nodes;
    const size_t bytes =
        own_nodes * ggml.tensor_overhead() + ggml.graph_overhead_custom(nodes, false);
    void *memory = malloc(bytes); /* ggml would abort if it had to, and could not */
    run r = {.original = graph, .engine = e, .steps = calloc(steps, sizeof(step))};
    enum ggml_status status = HOST_NO_MEMORY;
    if (memory && r.steps) {
        r.memory = ggml.init((struct ggml_init_params){bytes, memory, true});
        r.graph = graph_like(graph, r.memory, nodes);
        status = add_nodes(&r) ? ggml.backend_graph_compute(e->cpu, r.graph) : HOST_FAILED;
        ggml.free(r.memory);
        for (const step *s = r.steps; s < r.steps + r.step_count; s++) {
            if (s->attended && is_compressed(s->attended)) warn_of_misfit(s->attended->fit.counts);
            if (s->sights) free_sights(s->sights, read_attention(s->node).slices);
        }
    }
    free(r.steps);
    free(memory);
    return r.has_failed ? HOST_FAILED : status;
}
