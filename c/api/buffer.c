#include "api/buffer.h"

void tq_order_admit(tq_stream_order *order, void *stream) {
    uintptr_t first = 0;
    const uintptr_t own = ~(uintptr_t)stream;
    if (atomic_load(&order->first) == own) return;
    if (!atomic_compare_exchange_strong(&order->first, &first, own) && first != own) {
        atomic_fetch_or(&order->doubts, 1);
    }
}

bool tq_order_is_of(const tq_stream_order *order, const void *stream) {
    return atomic_load(&order->first) == ~(uintptr_t)stream;
}

void tq_order_suspend(tq_stream_order *order) { atomic_fetch_add(&order->doubts, 2); }
void tq_order_resume(tq_stream_order *order) { atomic_fetch_sub(&order->doubts, 2); }

static void *stream_of(const tq_stream_order *order) {
    return (void *)~atomic_load(&order->first); /* NOLINT(performance-no-int-to-ptr) */
}

static bool is_certain(const tq_stream_order *order) {
    return atomic_load(&order->first) != 0 && atomic_load(&order->doubts) == 0;
}

static tq_status reserve(tq_context *context, const tq_stream_order *order, tq_buffer *buffer,
                         int64_t bytes, bool for_tokens, tq_error *error) {
    if (buffer->bytes >= bytes) return TQ_OK;
    tq_buffer_release(context, buffer);
    void *memory = NULL;
    if (order && context->backend->allocate_in_order && is_certain(order)) {
        TQ_TRY(context->backend->allocate_in_order(context->device, bytes, stream_of(order),
                                                   &memory, error));
    } else {
        order = NULL;
        TQ_TRY((for_tokens ? tq_page_memory_allocate : tq_memory_allocate)(context, bytes, &memory,
                                                                           error));
    }
    *buffer = (tq_buffer){memory, bytes, for_tokens, order};
    return TQ_OK;
}

tq_status tq_buffer_reserve(tq_context *context, tq_buffer *buffer, int64_t bytes,
                            tq_error *error) {
    return reserve(context, NULL, buffer, bytes, false, error);
}

tq_status tq_buffer_reserve_in_order(tq_context *context, const tq_stream_order *order,
                                     tq_buffer *buffer, int64_t bytes, tq_error *error) {
    return reserve(context, order, buffer, bytes, false, error);
}

tq_status tq_buffer_reserve_for_tokens(tq_context *context, const tq_stream_order *order,
                                       tq_buffer *buffer, int64_t bytes, tq_error *error) {
    return reserve(context, order, buffer, bytes, true, error);
}

tq_status tq_buffer_upload(tq_context *context, tq_buffer *buffer, const void *from, int64_t bytes,
                           void *stream, tq_error *error) {
    TQ_TRY(tq_buffer_reserve(context, buffer, bytes, error));
    if (buffer->order) {
        return context->backend->upload(context->device, buffer->data, from, bytes, stream, error);
    }
    return tq_memory_copy(context, buffer->data, from, bytes, TQ_COPY_TO_BACKEND, stream, error);
}

void tq_buffer_release(tq_context *context, tq_buffer *buffer) {
    if (buffer->order) {
        context->backend->release_in_order(context->device, buffer->data, stream_of(buffer->order),
                                           !is_certain(buffer->order));
    } else if (buffer->data) {
        (buffer->holds_tokens ? tq_page_memory_free : tq_memory_free)(context, buffer->data,
                                                                      buffer->bytes);
    }
    *buffer = (tq_buffer){0};
}

tq_status tq_find_scratch(tq_context *context, tq_launch *launch, int64_t bytes, tq_buffer *own,
                          tq_error *error) {
    if (launch->scratch) return tq_check_scratch(launch, bytes, error);
    if (launch->phase != TQ_PHASE_ALL) {
        return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "attention in phases needs launch.scratch");
    }
    TQ_TRY(tq_buffer_reserve(context, own, bytes, error));
    launch->scratch = own->data;
    launch->scratch_bytes = own->bytes;
    return TQ_OK;
}
