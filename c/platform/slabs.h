/* Memory for a cache's pages, from large mappings that the system backs with huge pages. Attention
 * streams through pages that were allocated one by one, and would otherwise miss the TLB every
 * 4 KiB. Any thread may allocate and release. */
#ifndef TQ_PLATFORM_SLABS_H
#define TQ_PLATFORM_SLABS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* All zeros is an empty set, and so is one whose memory has all been released. */
typedef struct tq_slabs {
    _Atomic int64_t locked_in; /* a process id, so that a forked child does not wait for ever */
    struct tq_slab *first;
    int64_t used_bytes;
    int64_t excess_bytes; /* that huge pages take beyond 4/3 of what they hold */
} tq_slabs;

/* Aligned to 64 bytes, or NULL. Outside Linux, everything comes from tq_system_allocate. */
void *tq_slabs_allocate(tq_slabs *slabs, int64_t bytes);
void tq_slabs_release(tq_slabs *slabs, void *memory, int64_t bytes);

#endif
