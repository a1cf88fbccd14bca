/* Back-end memory that knows its size. */
#ifndef TQ_API_BUFFER_H
#define TQ_API_BUFFER_H

#include <stdatomic.h>

#include "api/checks.h"

/* What is known of the streams that use some buffers. While there is only one, a GPU can allocate,
 * fill and free them in its order, with no wait. All zeros has seen none. */
typedef struct tq_stream_order {
    atomic_uintptr_t first; /* the complement of its handle */
    atomic_int doubts;      /* 1 once there has been another, plus 2 for each suspension */
} tq_stream_order;

/* Call before the stream gets any work on the buffers that is not waited for. */
void tq_order_admit(tq_stream_order *order, void *stream);
bool tq_order_is_of(const tq_stream_order *order, const void *stream);
/* Between these two, the stream is not used: it may be gone. */
void tq_order_suspend(tq_stream_order *order);
void tq_order_resume(tq_stream_order *order);

/* All zeros is an empty buffer. */
typedef struct tq_buffer {
    char *data;
    int64_t bytes;
    bool holds_tokens;
    const tq_stream_order *order; /* if it was allocated in one, which has to outlive it */
} tq_buffer;

/* Makes the buffer at least this large. Growing loses its contents. */
tq_status tq_buffer_reserve(tq_context *context, tq_buffer *buffer, int64_t bytes, tq_error *error);
/* The same, for work on a stream that `order` has admitted. It may be NULL. */
tq_status tq_buffer_reserve_in_order(tq_context *context, const tq_stream_order *order,
                                     tq_buffer *buffer, int64_t bytes, tq_error *error);
/* Likewise, from where pages lie together. */
tq_status tq_buffer_reserve_for_tokens(tq_context *context, const tq_stream_order *order,
                                       tq_buffer *buffer, int64_t bytes, tq_error *error);
/* As tq_buffer_reserve, and then fills it from ordinary memory. */
tq_status tq_buffer_upload(tq_context *context, tq_buffer *buffer, const void *from, int64_t bytes,
                           void *stream, tq_error *error);
void tq_buffer_release(tq_context *context, tq_buffer *buffer);

/* Checks the launch's scratch, or gives it that of `own`, which the caller then releases. */
tq_status tq_find_scratch(tq_context *context, tq_launch *launch, int64_t bytes, tq_buffer *own,
                          tq_error *error);

#endif
