#include "cache/list.h"

#include <string.h>

#define LIST_GRANULE 16 /* runs; a long step resizes its list this seldom */
#define POINTER_BYTES ((int64_t)sizeof(tq_run *))

static int64_t capacity_for(int64_t count) {
    return (count + LIST_GRANULE - 1) / LIST_GRANULE * LIST_GRANULE;
}

static int64_t slot_bytes(const tq_cache_options *options) {
    return options->kv_heads * (int64_t)sizeof(tq_page);
}

int64_t tq_list_bytes(const tq_cache_options *options, int64_t count) {
    return capacity_for(count) * (POINTER_BYTES + slot_bytes(options));
}

static tq_status resize(tq_context *context, tq_run_list *list, int64_t capacity, tq_error *error) {
    if (list->runs && capacity == list->capacity) return TQ_OK;
    void *runs = NULL;
    TQ_TRY(tq_host_allocate(context, capacity * POINTER_BYTES, &runs, error));
    if (list->runs) memcpy(runs, (void *)list->runs, (size_t)(list->count * POINTER_BYTES));
    tq_host_free(context, (void *)list->runs, list->capacity * POINTER_BYTES);
    list->runs = (tq_run **)runs;
    list->capacity = capacity;
    return TQ_OK;
}

tq_status tq_list_clone(const tq_cache_setup *setup, const tq_run_list *list, tq_run_list *copy,
                        tq_error *error) {
    tq_run_list clone = {.table_is_stale = true};
    if (list->count > 0) TQ_TRY(resize(setup->context, &clone, list->capacity, error));
    for (; clone.count < list->count; clone.count++) {
        clone.runs[clone.count] = tq_run_hold(list->runs[clone.count]);
    }
    clone.cut_page = tq_run_hold(list->cut_page);
    *copy = clone;
    return TQ_OK;
}

void tq_list_release(const tq_cache_setup *setup, tq_run_list *list) {
    tq_list_keep(setup, list, 0, 0);
    tq_run_release(setup, list->cut_page);
    tq_host_free(setup->context, (void *)list->runs, list->capacity * POINTER_BYTES);
    tq_buffer_release(setup->context, &list->table);
    *list = (tq_run_list){0};
}

tq_status tq_list_push(const tq_cache_setup *setup, tq_run_list *list, tq_run *run,
                       tq_error *error) {
    const tq_status status = resize(setup->context, list, capacity_for(list->count + 1), error);
    if (status != TQ_OK) {
        tq_run_release(setup, run);
        return status;
    }
    list->runs[list->count++] = run;
    list->table_is_stale = true;
    return TQ_OK;
}

void tq_list_replace(const tq_cache_setup *setup, tq_run_list *list, int64_t index, tq_run *run) {
    tq_run_release(setup, list->runs[index]);
    list->runs[index] = run;
    list->table_is_stale = true;
}

void tq_list_set_cut_page(const tq_cache_setup *setup, tq_run_list *list, tq_run *run) {
    tq_run_release(setup, list->cut_page);
    list->cut_page = run;
}

void tq_list_keep(const tq_cache_setup *setup, tq_run_list *list, int64_t first, int64_t count) {
    for (int64_t index = 0; index < list->count; index++) {
        if (index >= first && index < first + count) {
            list->runs[index - first] = list->runs[index];
        } else {
            tq_run_release(setup, list->runs[index]);
        }
    }
    list->count = count;
    list->table_is_stale = true;
}

static void write_table(const tq_cache_setup *setup, const tq_run_list *list, tq_page *table) {
    for (int64_t index = 0; index < list->count; index++) {
        for (int64_t head = 0; head < setup->options.kv_heads; head++) {
            *table++ = tq_page_of(setup, list->runs[index], head);
        }
    }
}

static tq_status upload_table(const tq_cache_setup *setup, tq_run_list *list, void *stream,
                              tq_error *error) {
    const int64_t bytes = list->count * slot_bytes(&setup->options);
    void *table = NULL;
    TQ_TRY(tq_host_allocate(setup->context, bytes, &table, error));
    write_table(setup, list, table);
    const tq_status status =
        tq_buffer_upload(setup->context, &list->table, table, bytes, stream, error);
    tq_host_free(setup->context, table, bytes);
    return status;
}

tq_status tq_list_publish(const tq_cache_setup *setup, tq_run_list *list, void *stream,
                          tq_error *error) {
    if (!list->table_is_stale) return TQ_OK;
    if (list->count == 0) {
        tq_list_release(setup, list);
        return TQ_OK;
    }
    TQ_TRY(resize(setup->context, list, capacity_for(list->count), error));
    const int64_t table_bytes = list->capacity * slot_bytes(&setup->options);
    if (list->table.bytes > table_bytes) tq_buffer_release(setup->context, &list->table);
    /* A fork is made on any stream, and waits for it. */
    const tq_stream_order *order = tq_order_is_of(&setup->order, stream) ? &setup->order : NULL;
    TQ_TRY(tq_buffer_reserve_in_order(setup->context, order, &list->table, table_bytes, error));
    TQ_TRY(upload_table(setup, list, stream, error));
    list->table_is_stale = false;
    return TQ_OK;
}

const tq_kernel_page *tq_list_table(const tq_cache_options *options, const tq_run_list *list,
                                    int64_t index) {
    if (list->count == 0) return NULL;
    return (const tq_kernel_page *)(const void *)list->table.data + index * options->kv_heads;
}
