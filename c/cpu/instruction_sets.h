/* The instruction sets by name, and the kernels of each. */
#ifndef TQ_CPU_INSTRUCTION_SETS_H
#define TQ_CPU_INSTRUCTION_SETS_H

#include "cpu/kernels.h"

#define TQ_CPU_BACKENDS 6

/* From the plainest to the best, whether they run here or not. */
const char *tq_cpu_backend_name(int index);
const char *tq_best_cpu_backend(void);

/* TQ_ERROR_UNAVAILABLE says what this machine lacks. */
tq_status tq_choose_kernels(const char *name, tq_kernels *kernels, tq_error *error);
/* The reference, which uses levels only to score blocks. */
tq_kernels tq_scalar_kernels(void);

#endif
