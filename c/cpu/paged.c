#include "cpu/paged.h"

#include <inttypes.h>
#include <string.h>

#include "backend/error.h"
#include "cpu/backend.h"
#include "cpu/operations.h"

/* The sinks, and the window's blocks that the queries between two seals can see. */
#define MOST_SEGMENTS (1 + TQ_MAX_PAGED_WINDOW / TQ_PAGE + 2)

typedef struct request {
    void *device;
    const tq_paged_plan *plan;
    const tq_paged_args *args;
    tq_launch launch;     /* with the scratch that attention and gathering may use */
    tq_tiled_page *table; /* in scratch */
    tq_fault *fault;
    int64_t index;
    int64_t first_row; /* of the batch */
    tq_interval positions;
} request;

typedef struct kv_rows {
    tq_mutable_rows keys;
    tq_mutable_rows values;
} kv_rows;

static int64_t table_bytes(const tq_paged_plan *plan, const tq_paged_args *args) {
    return args->table_width * plan->kv_heads * (int64_t)sizeof(tq_tiled_page);
}

static tq_exact_layout exact_layout(const tq_paged_plan *plan, int tokens) {
    return tq_lay_out_exact((int)plan->window_format, (int)plan->key_dim, (int)plan->value_dim,
                            tokens);
}

static tq_attention_args attention_shape(const tq_paged_plan *plan, const tq_paged_args *args,
                                         int64_t queries) {
    return (tq_attention_args){.size = sizeof(tq_attention_args),
                               .query_heads = args->query_heads,
                               .kv_heads = plan->kv_heads,
                               .query_count = queries,
                               .key_dim = plan->key_dim,
                               .value_dim = plan->value_dim};
}

/* Fewer queries may need more, since their context is split. */
int64_t tq_cpu_paged_scratch_bytes(void *device, const tq_paged_plan *plan,
                                   const tq_paged_args *args, const tq_launch *launch) {
    int64_t most = plan->kv_heads * exact_layout(plan, TQ_PAGE).head_bytes;
    for (int64_t queries = 1; queries <= tq_min(args->tokens, TQ_PAGE); queries++) {
        const tq_attention_args shape = attention_shape(plan, args, queries);
        most = tq_max(most, tq_cpu_backend()->attention_scratch_bytes(device, &shape, launch));
    }
    return TQ_CACHE_LINE + table_bytes(plan, args) + most;
}

/* NULL, with a fault, if the entry is not a block of the pool. */
static uint8_t *block_at(const request *self, const tq_paged_pool *pool, int entry) {
    const int32_t block = pool->table[self->index * pool->table_stride + entry];
    if (block >= 0 && block < pool->blocks)
        return (uint8_t *)pool->data + block * pool->block_stride;
    *self->fault = tq_make_fault(TQ_FAULT_BLOCK, self->index, entry);
    return NULL;
}

static kv_rows rows_in(const tq_paged_plan *plan, uint8_t *block, int tokens, int row) {
    const tq_exact_layout at = exact_layout(plan, tokens);
    const tq_format format = plan->window_format;
    return (kv_rows){
        {block + at.keys_at + row * at.key_bytes, 0, format, at.key_bytes, at.head_bytes},
        {block + row * at.value_bytes, 0, format, at.value_bytes, at.head_bytes}};
}

/* Finds the exact tokens from `position` on, and gives how many of those before `end` lie together;
 * 0 after a fault. */
static int find_exact(const request *self, int position, int end, kv_rows *rows) {
    const int sinks = self->plan->rule.sink_tokens;
    const bool is_sink = position < sinks;
    uint8_t *block = is_sink ? block_at(self, &self->args->pages, 0)
                             : block_at(self, &self->args->window, position / TQ_PAGE);
    if (!block) return 0;
    const int tokens = is_sink ? sinks : TQ_PAGE;
    *rows = rows_in(self->plan, block, tokens, position % TQ_PAGE);
    return (int)tq_min(end - position, tokens - position % TQ_PAGE);
}

static tq_rows readable(tq_mutable_rows rows) {
    return (tq_rows){rows.data, rows.bytes, rows.format, rows.row_stride, rows.head_stride};
}

static tq_rows batch_rows(const request *self, tq_rows rows, int position) {
    rows.data = tq_row_at(&rows, 0, self->first_row + position - self->positions.begin);
    return rows;
}

static tq_status transfer(const request *self, tq_rows keys, tq_rows values, kv_rows to, int count,
                          tq_error *error) {
    const tq_paged_plan *plan = self->plan;
    const tq_append_args work = {
        .transfers = {{keys, to.keys, plan->kv_heads, count, plan->key_dim, plan->limit,
                       TQ_FAULT_KEY, TQ_FAULT_KEY_RANGE},
                      {values, to.values, plan->kv_heads, count, plan->value_dim, plan->limit,
                       TQ_FAULT_VALUE, TQ_FAULT_VALUE_RANGE}}};
    return tq_cpu_backend()->append(self->device, &work, &self->launch, error);
}

/* A kernel counts the rows that it was given, which start at `position`. */
static tq_status locate(tq_status status, const request *self, int position, tq_error *error) {
    if (status == TQ_OK || !error) return status;
    const tq_error cause = *error;
    return TQ_FAIL(error, status, "request %" PRId64 ", counting from position %d: %.400s",
                   self->index, position, cause.message);
}

static tq_status append(const request *self, tq_error *error) {
    for (int position = self->positions.begin; position < self->positions.end;) {
        kv_rows to;
        const int count = find_exact(self, position, self->positions.end, &to);
        if (count == 0) break;
        const tq_status status =
            transfer(self, batch_rows(self, self->args->keys, position),
                     batch_rows(self, self->args->values, position), to, count, error);
        TQ_TRY(locate(status, self, position, error));
        position += count;
    }
    return TQ_OK;
}

/* Fills in the page's entries of the table; false after a fault. */
static bool list_page(const request *self, int page) {
    const tq_paged_plan *plan = self->plan;
    uint8_t *block = block_at(self, &self->args->pages, tq_page_entry(plan->rule, page));
    for (int64_t head = 0; block && head < plan->kv_heads; head++) {
        self->table[page * plan->kv_heads + head] =
            (tq_tiled_page){.data = block + plan->heads[head].offset,
                            .balance = plan->balances + head * plan->key_dim,
                            .key_format = (uint8_t)plan->heads[head].key_format,
                            .value_format = (uint8_t)plan->heads[head].value_format};
    }
    return block != NULL;
}

/* After the sinks, a page's rows lie in two blocks, so they are gathered first. */
static tq_status seal_page(const request *self, int page, tq_error *error) {
    const tq_paged_plan *plan = self->plan;
    const int start = tq_page_position(plan->rule, page);
    for (int row = 0; row < TQ_PAGE;) {
        kv_rows from;
        const int count = find_exact(self, start + row, start + TQ_PAGE, &from);
        if (count == 0) return TQ_OK;
        TQ_TRY(transfer(self, readable(from.keys), readable(from.values),
                        rows_in(plan, self->launch.scratch, TQ_PAGE, row), count, error));
        row += count;
    }
    if (!list_page(self, page)) return TQ_OK;
    const kv_rows rows = rows_in(plan, self->launch.scratch, TQ_PAGE, 0);
    const tq_seal_tiled_args args = {.size = sizeof args,
                                     .kv_heads = plan->kv_heads,
                                     .key_dim = plan->key_dim,
                                     .value_dim = plan->value_dim,
                                     .pages = self->table + page * plan->kv_heads,
                                     .rotation = plan->rotation,
                                     .count = TQ_PAGE,
                                     .keys = readable(rows.keys),
                                     .values = readable(rows.values)};
    return tq_cpu_backend()->seal_tiled(self->device, &args, false, &self->launch, error);
}

static tq_status seal(const request *self, tq_error *error) {
    const tq_paged_rule rule = self->plan->rule;
    const int end = tq_seals_pages(rule) ? tq_pages_due(rule, self->positions.end) : 0;
    for (int page = tq_pages_due(rule, self->positions.begin); !*self->fault && page < end;
         page++) {
        TQ_TRY(locate(seal_page(self, page, error), self, tq_page_position(rule, page), error));
    }
    return TQ_OK;
}

static void list_exact(const request *self, int position, int end, tq_segment *segments,
                       int64_t *count) {
    while (position < end) {
        kv_rows rows;
        const int found = find_exact(self, position, end, &rows);
        if (found == 0) return;
        segments[(*count)++] =
            (tq_segment){position, found, readable(rows.keys), readable(rows.values)};
        position += found;
    }
}

/* All these queries see the same pages sealed. */
static tq_status attend_between_seals(const request *self, tq_interval queries, tq_error *error) {
    const tq_paged_plan *plan = self->plan;
    const tq_paged_rule rule = plan->rule;
    const int seen =
        tq_reach_of(tq_make_visibility(queries.begin, true, rule.sliding_window), 0).begin;
    const int pages = tq_pages_due(rule, queries.begin);
    const int first_page = (int)tq_min(tq_max(seen - rule.sink_tokens, 0) / TQ_PAGE, pages);
    for (int page = first_page; page < pages; page++) {
        if (!list_page(self, page)) return TQ_OK;
    }
    tq_segment segments[MOST_SEGMENTS];
    tq_attention_args args = attention_shape(plan, self->args, queries.end - queries.begin);
    list_exact(self, seen, (int)tq_min(rule.sink_tokens, queries.end), segments,
               &args.segment_count);
    list_exact(self, (int)tq_max(seen, tq_page_position(rule, pages)), queries.end, segments,
               &args.segment_count);
    if (*self->fault) return TQ_OK;

    args.segments = segments;
    args.tiled =
        (tq_tiled_segment){tq_page_position(rule, first_page), (pages - first_page) * TQ_PAGE,
                           self->table + first_page * plan->kv_heads};
    args.queries = batch_rows(self, self->args->queries, queries.begin);
    args.query_position = queries.begin;
    args.key_rotation = args.value_rotation = plan->rotation;
    args.output = self->args->output;
    args.output.data =
        tq_mutable_row_at(&args.output, 0, self->first_row + queries.begin - self->positions.begin);
    args.scale = plan->scale;
    args.softcap = plan->softcap;
    args.causal = true;
    args.sliding_window = rule.sliding_window;
    args.sink_logits = plan->sink_logits;
    return tq_cpu_backend()->attend(self->device, &args, &self->launch, error);
}

static tq_status attend(const request *self, tq_error *error) {
    const int sinks = self->plan->rule.sink_tokens;
    for (int begin = self->positions.begin; !*self->fault && begin < self->positions.end;) {
        const int64_t to_next_seal = TQ_PAGE - ((int64_t)begin + TQ_PAGE - sinks) % TQ_PAGE;
        const int end = (int)tq_min(begin + to_next_seal, self->positions.end);
        TQ_TRY(locate(attend_between_seals(self, (tq_interval){begin, end}, error), self, begin,
                      error));
        begin = end;
    }
    return TQ_OK;
}

static void clear_padding(const tq_paged_plan *plan, const tq_paged_args *args) {
    const tq_interval real =
        tq_rows_of_requests(args->starts[0], args->starts[args->requests], (int)args->tokens);
    const int bytes = tq_bytes_per_row((int)args->output.format, (int)plan->value_dim);
    for (int row = 0; row < args->tokens; row++) {
        if (tq_contains(real, row)) continue;
        for (int64_t head = 0; head < args->query_heads; head++) {
            memset(tq_mutable_row_at(&args->output, head, row), 0, (size_t)bytes);
        }
    }
}

tq_status tq_cpu_paged(void *device, tq_batch_operation operation, const tq_paged_plan *plan,
                       const tq_paged_args *args, const tq_launch *launch, tq_fault *fault,
                       tq_error *error) {
    request self = {device, plan, args, *launch, NULL, fault};
    if (operation != TQ_BATCH_APPEND) {
        uint8_t *scratch = (uint8_t *)launch->scratch + -(uintptr_t)launch->scratch % TQ_CACHE_LINE;
        self.table = (void *)scratch;
        self.launch.scratch = scratch + table_bytes(plan, args);
    }
    if (operation == TQ_BATCH_ATTEND) clear_padding(plan, args);
    for (; !*fault && self.index < args->requests; self.index++) {
        const int first = args->starts[self.index];
        const int end = args->starts[self.index + 1];
        const int length = args->lengths[self.index];
        if (first == end) continue;
        if (!tq_is_valid_request(first, end, length, args->tokens, args->table_width)) {
            *fault = tq_make_fault(TQ_FAULT_REQUEST, self.index, 0);
            break;
        }
        self.first_row = first;
        self.positions = (tq_interval){length - (end - first), length};
        TQ_TRY(operation == TQ_BATCH_APPEND ? append(&self, error)
               : operation == TQ_BATCH_SEAL ? seal(&self, error)
                                            : attend(&self, error));
    }
    return TQ_OK;
}
