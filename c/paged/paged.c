/* The calls for engines that own paged memory: checks and scratch, then the back end. */
#include <inttypes.h>

#include "api/checks.h"
#include "layer/choices.h"
#include "layer/values.h"

#define MOST_REQUESTS (TQ_FAULT_NO_HEAD - 1)

struct tq_paged_layer {
    tq_cache_setup *setup;
    tq_paged_plan plan;
    tq_paged_sizes sizes;
    tq_buffer backend_heads;
    tq_buffer no_rows; /* the starts and the length of an idle request */
    tq_paged_head heads[];
};

static int64_t heads_bytes(const tq_cache_options *options) {
    return options->kv_heads * (int64_t)sizeof(tq_paged_head);
}

static tq_status import_options(tq_cache_options *options, tq_layer_profile *profile,
                                const tq_cache_options *given, tq_error *error) {
    TQ_TRY(tq_import_cache_options(options, profile, given, error));
    if (!options->profile) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "paged memory needs a profile, which makes the size of a page known");
    }
    TQ_TRY(tq_check_range(options->min_tokens, 0, 0, "in paged memory, min_tokens", error));
    TQ_TRY(tq_check_range(options->max_bytes, 0, 0, "in paged memory, max_bytes", error));
    TQ_TRY(tq_check_range(options->sink_tokens, 0, TQ_PAGE, "in paged memory, sink_tokens", error));
    if (options->hot_window % TQ_PAGE == 0 && options->hot_window <= TQ_MAX_PAGED_WINDOW)
        return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                   "in paged memory, hot_window must be a multiple of %d up to %d, not %" PRId64,
                   TQ_PAGE, TQ_MAX_PAGED_WINDOW, options->hot_window);
}

static tq_paged_rule rule_of(const tq_cache_options *options) {
    return (tq_paged_rule){(int32_t)options->sink_tokens, (int32_t)options->hot_window,
                           (int32_t)options->sliding_window};
}

/* Also fills in `heads`, unless that is NULL. */
static tq_paged_sizes lay_out(const tq_cache_options *options, tq_paged_head *heads) {
    int64_t bytes = 0;
    for (int64_t head = 0; head < options->kv_heads; head++) {
        const tq_stored_head stored = tq_narrowest_head(options, head);
        if (heads) heads[head] = (tq_paged_head){bytes, stored.key_format, stored.value_format};
        bytes += tq_stored_page_bytes(options, &stored, true);
    }
    const int64_t token_bytes = options->kv_heads * tq_exact_token_bytes(options);
    const int64_t sinks = (options->sink_tokens * token_bytes + TQ_PAGE - 1) / TQ_PAGE * TQ_PAGE;
    return (tq_paged_sizes){.size = sizeof(tq_paged_sizes),
                            .page_block_bytes = tq_max(bytes, sinks),
                            .window_block_bytes = TQ_PAGE * token_bytes,
                            .first_page_entry = tq_page_entry(rule_of(options), 0),
                            .window_tokens = tq_window_tokens(rule_of(options))};
}

tq_status tq_paged_get_sizes(const tq_cache_options *options, tq_paged_sizes *sizes,
                             tq_error *error) {
    tq_cache_options checked;
    tq_layer_profile profile;
    TQ_TRY(import_options(&checked, &profile, options, error));
    const tq_paged_sizes found = lay_out(&checked, NULL);
    return tq_export_struct(sizes, &found, sizeof found, "sizes", error);
}

static tq_status plan_layer(tq_paged_layer *layer, tq_error *error) {
    const tq_cache_setup *setup = layer->setup;
    const tq_cache_options *options = &setup->options;
    layer->sizes = lay_out(options, layer->heads);
    TQ_TRY(tq_buffer_upload(setup->context, &layer->backend_heads, layer->heads,
                            heads_bytes(options), NULL, error));
    static const int32_t zeros[2];
    TQ_TRY(tq_buffer_upload(setup->context, &layer->no_rows, zeros, sizeof zeros, NULL, error));
    layer->plan = (tq_paged_plan){.kv_heads = options->kv_heads,
                                  .key_dim = options->key_dim,
                                  .value_dim = options->value_dim,
                                  .window_format = options->window_format,
                                  .limit = tq_value_limit(options, options->key_format),
                                  .rule = rule_of(options),
                                  .scale = setup->scale,
                                  .softcap = options->softcap,
                                  .rotation = setup->rotation,
                                  .host_heads = layer->heads,
                                  .heads = (const void *)layer->backend_heads.data,
                                  .balances = (const void *)setup->balances.data,
                                  .sink_logits = (const void *)setup->sink_logits.data};
    return tq_synchronize(setup->context, NULL, error); /* the first call may come on any stream */
}

tq_status tq_paged_layer_create(tq_context *context, const tq_cache_options *options,
                                tq_paged_layer **layer, tq_error *error) {
    TQ_TRY(tq_check_pointer((void *)layer, "layer", error));
    *layer = NULL;
    TQ_TRY(tq_check_pointer(context, "context", error));
    tq_cache_options checked;
    tq_layer_profile profile;
    TQ_TRY(import_options(&checked, &profile, options, error));
    tq_cache_setup *setup = NULL;
    void *memory = NULL;
    tq_status status = tq_setup_create(context, &checked, &setup, error);
    if (status == TQ_OK) {
        status = tq_host_allocate(context, (int64_t)sizeof **layer + heads_bytes(&checked), &memory,
                                  error);
    }
    if (status != TQ_OK) {
        tq_setup_release(setup);
        return status;
    }
    tq_paged_layer *made = memory;
    *made = (tq_paged_layer){.setup = setup};
    status = plan_layer(made, error);
    if (status == TQ_OK) {
        *layer = made;
    } else {
        tq_paged_layer_destroy(made);
    }
    return status;
}

void tq_paged_layer_destroy(tq_paged_layer *layer) {
    if (!layer) return;
    tq_cache_setup *setup = layer->setup;
    tq_buffer_release(setup->context, &layer->backend_heads);
    tq_buffer_release(setup->context, &layer->no_rows);
    tq_host_free(setup->context, layer, (int64_t)sizeof *layer + heads_bytes(&setup->options));
    tq_setup_release(setup);
}

static tq_status check_pool(tq_paged_pool *pool, int64_t block_bytes, int64_t table_width,
                            tq_error *error) {
    if (pool->block_stride == 0) pool->block_stride = block_bytes;
    if (pool->table_stride == 0) pool->table_stride = table_width;
    TQ_TRY(tq_check_pointer(pool->data, "data", error));
    TQ_TRY(tq_check_alignment(pool->data, TQ_PAGE_ALIGNMENT, "data", error));
    TQ_TRY(tq_check_range(pool->block_stride, block_bytes, INT64_MAX, "block_stride", error));
    TQ_TRY(tq_check_range(pool->blocks, 1, tq_min(INT32_MAX, INT64_MAX / pool->block_stride),
                          "blocks", error));
    if (pool->block_stride % TQ_PAGE_ALIGNMENT != 0) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "block_stride must be a multiple of %d",
                       TQ_PAGE_ALIGNMENT);
    }
    TQ_TRY(tq_check_pointer(pool->table, "table", error));
    TQ_TRY(tq_check_alignment(pool->table, sizeof *pool->table, "table", error));
    return tq_check_range(pool->table_stride, table_width, INT32_MAX, "table_stride", error);
}

static tq_status in_pool(tq_status status, const char *pool, tq_error *error) {
    if (status == TQ_OK || !error) return status;
    const tq_error cause = *error;
    return TQ_FAIL(error, status, "%s.%.440s", pool, cause.message);
}

static tq_status import_shape(const tq_paged_layer *layer, tq_paged_args *args, tq_launch *launch,
                              const tq_paged_args *given_args, const tq_launch *given_launch,
                              tq_error *error) {
    TQ_TRY(tq_check_pointer(layer, "layer", error));
    TQ_TRY(tq_import_call(layer->setup->context, args, sizeof *args, given_args, launch,
                          given_launch, error));
    if (launch->phase != TQ_PHASE_ALL) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "paged calls do not run in phases");
    }
    TQ_TRY(tq_check_range(args->requests, 0, MOST_REQUESTS, "requests", error));
    TQ_TRY(tq_check_range(args->tokens, 0, TQ_MAX_TOKENS, "tokens", error));
    TQ_TRY(tq_check_range(args->table_width, 1, TQ_MAX_TOKENS / TQ_PAGE + 1, "table_width", error));
    if (args->query_heads == 0) args->query_heads = layer->plan.kv_heads;
    return tq_check_heads(args->query_heads, layer->plan.kv_heads, error);
}

/* A batch of padding alone still has rows to clear, so it gets one idle request. */
static tq_status check_batch(const tq_paged_layer *layer, tq_paged_args *args, tq_error *error) {
    if (args->requests == 0) {
        args->requests = 1;
        args->starts = args->lengths = (const void *)layer->no_rows.data;
        args->pages = args->window = (tq_paged_pool){0};
        return TQ_OK;
    }
    TQ_TRY(tq_check_pointer(args->starts, "starts", error));
    TQ_TRY(tq_check_alignment(args->starts, sizeof *args->starts, "starts", error));
    TQ_TRY(tq_check_pointer(args->lengths, "lengths", error));
    TQ_TRY(tq_check_alignment(args->lengths, sizeof *args->lengths, "lengths", error));
    const tq_paged_sizes *sizes = &layer->sizes;
    TQ_TRY(in_pool(check_pool(&args->pages, sizes->page_block_bytes, args->table_width, error),
                   "pages", error));
    return in_pool(check_pool(&args->window, sizes->window_block_bytes, args->table_width, error),
                   "window", error);
}

static tq_status import_rows(const tq_paged_layer *layer, tq_batch_operation operation,
                             tq_paged_args *args, tq_error *error) {
    const tq_context *context = layer->setup->context;
    const tq_paged_plan *plan = &layer->plan;
    const int64_t heads = operation == TQ_BATCH_APPEND ? plan->kv_heads : args->query_heads;
    const tq_shape keys = {heads, args->tokens, plan->key_dim};
    const tq_shape values = {heads, args->tokens, plan->value_dim};
    if (operation == TQ_BATCH_APPEND) {
        TQ_TRY(tq_import_rows(context, &args->keys, keys, TQ_NEED_FLOAT, "keys", error));
        return tq_import_rows(context, &args->values, values, TQ_NEED_FLOAT, "values", error);
    }
    const int64_t sinks = layer->setup->options.sink_logit_count;
    if (sinks > 0 && sinks != heads) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT,
                       "there are %" PRId64 " query heads, but the layer has %" PRId64
                       " sink_logits",
                       heads, sinks);
    }
    TQ_TRY(tq_import_rows(context, &args->queries, keys, TQ_NEED_FLOAT, "queries", error));
    return tq_import_mutable_rows(context, &args->output, values, TQ_NEED_FLOAT, "output", error);
}

static int64_t scratch_bytes(const tq_paged_layer *layer, const tq_paged_args *args,
                             const tq_launch *launch) {
    const tq_context *context = layer->setup->context;
    if (args->tokens == 0) return 0;
    tq_paged_args counts = *args;
    counts.requests = tq_max(counts.requests, 1);
    return context->backend->paged_scratch_bytes(context->device, &layer->plan, &counts, launch);
}

tq_status tq_paged_scratch_bytes(const tq_paged_layer *layer, const tq_paged_args *args,
                                 const tq_launch *launch, int64_t *bytes, tq_error *error) {
    tq_paged_args call;
    tq_launch where;
    TQ_TRY(import_shape(layer, &call, &where, args, launch, error));
    TQ_TRY(tq_check_pointer(bytes, "bytes", error));
    *bytes = scratch_bytes(layer, &call, &where);
    return TQ_OK;
}

static tq_status run(const tq_paged_layer *layer, tq_batch_operation operation,
                     const tq_paged_args *args, const tq_launch *launch, tq_error *error) {
    tq_paged_args call;
    tq_launch where;
    TQ_TRY(import_shape(layer, &call, &where, args, launch, error));
    if (call.tokens == 0) return TQ_OK;
    TQ_TRY(check_batch(layer, &call, error));
    if (operation != TQ_BATCH_SEAL) TQ_TRY(import_rows(layer, operation, &call, error));

    tq_context *context = layer->setup->context;
    const int64_t needed = operation == TQ_BATCH_APPEND ? 0 : scratch_bytes(layer, &call, &where);
    tq_buffer own = {0};
    if (!where.scratch) {
        TQ_TRY(tq_buffer_reserve(context, &own, needed, error));
        where.scratch = own.data;
        where.scratch_bytes = own.bytes;
    }
    TQ_TRY(tq_check_scratch(&where, needed, error));
    const tq_status status =
        context->backend->paged(context->device, operation, &layer->plan, &call, &where, error);
    tq_buffer_release(context, &own);
    return status;
}

tq_status tq_paged_append(const tq_paged_layer *layer, const tq_paged_args *args,
                          const tq_launch *launch, tq_error *error) {
    return run(layer, TQ_BATCH_APPEND, args, launch, error);
}

tq_status tq_paged_seal(const tq_paged_layer *layer, const tq_paged_args *args,
                        const tq_launch *launch, tq_error *error) {
    return run(layer, TQ_BATCH_SEAL, args, launch, error);
}

tq_status tq_paged_attend(const tq_paged_layer *layer, const tq_paged_args *args,
                          const tq_launch *launch, tq_error *error) {
    return run(layer, TQ_BATCH_ATTEND, args, launch, error);
}
