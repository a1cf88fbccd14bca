/* What the kernels of a batch share: finding a sequence, and the memory of its tokens. */
#include "format/walk.h"
#include "kernels/rows.metal"

/* One KV head of one request. */
struct Owner {
    tq_sequence sequence; /* a count that is not positive means there is nothing to do */
    int request;
    int head;
};

inline Owner open_request(constant tq_batch &batch, int request, int head) {
    return Owner{tq_sequence_of(&batch, request), request, head};
}

/* A token of the batch that belongs to no request gets a count of 0. */
inline Owner open_token(constant tq_batch &batch, int64_t token, int head) {
    Owner owner = open_request(batch, tq_request_of(&batch, int(token)), head);
    const int64_t row = token - owner.sequence.start;
    if (row < 0 || row >= owner.sequence.count) owner.sequence.count = 0;
    return owner;
}

inline tq_page_view stretch_at(constant tq_batch &batch, Owner owner, tq_place place) {
    const tq_page_view stretch =
        tq_view_at(&batch, owner.sequence, owner.request, owner.head, place);
    if (stretch.fault == TQ_FAULT_BLOCK) {
        report(batch.fault, TQ_FAULT_BLOCK, owner.request, stretch.entry);
    }
    return stretch;
}

/* A thread for each request. The other kernels find requests by their tokens, and so may never meet
 * a bad one. */
kernel void check_requests(constant tq_mtl_batch &args [[buffer(0)]],
                           uint3 group [[threadgroup_position_in_grid]],
                           uint rank [[thread_index_in_threadgroup]]) {
    const int request = int(group.x * TQ_MTL_THREADS + rank);
    if (request >= args.batch.requests) return;
    if (tq_sequence_of(&args.batch, request).count == TQ_BAD_REQUEST) {
        report(args.batch.fault, TQ_FAULT_REQUEST, request, 0);
    }
}
