/* The paged calls on a CPU, which can read the tables: each request in turn goes through the back
 * end's own operations, and those share out the threads. */
#ifndef TQ_CPU_PAGED_H
#define TQ_CPU_PAGED_H

#include "backend/backend.h"

int64_t tq_cpu_paged_scratch_bytes(void *device, const tq_paged_plan *plan,
                                   const tq_paged_args *args, const tq_launch *launch);
/* A bad request or block index is left in `fault`. */
tq_status tq_cpu_paged(void *device, tq_batch_operation operation, const tq_paged_plan *plan,
                       const tq_paged_args *args, const tq_launch *launch, tq_fault *fault,
                       tq_error *error);

#endif
