/* A slab is a mapping that is handed out in granules, and whose memory is managed in regions of one
 * huge page each. A region is in one of two states:
 *
 *   whole   It is one huge page, so its holes take memory too.
 *   split   It is small pages, of which only those in use take memory.
 *
 * A region becomes whole when it is first needed or is nearly full again, and sparse ones are split
 * when the holes of all whole regions pass a budget. The budget lets a window's pages come and go
 * without a system call. So slabs take at most 1.5 times what is in use, plus SPARE_BYTES. */
#define _GNU_SOURCE /* NOLINT: MADV_HUGEPAGE */
#include "platform/slabs.h"

#include "platform/system.h"

/* A sanitizer has to see each allocation by itself. */
#if defined(__linux__) && !defined(TQ_SANITIZED)
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* since Linux 6.1; older ones do the same in the background */
#endif

#define REGION_BYTES ((int64_t)2 << 20)
#define REGIONS 8
#define SLAB_BYTES (REGIONS * REGION_BYTES)
#define SPARE_BYTES (4 * REGION_BYTES)
#define GRANULE_BYTES 512
#define GRANULES ((int)(SLAB_BYTES / GRANULE_BYTES))
#define REGION_GRANULES (GRANULES / REGIONS)
#define LEAST_BYTES (8 * GRANULE_BYTES)
#define MOST_BYTES (SLAB_BYTES / 4)
#define WORD_BITS 64

typedef struct region {
    int used; /* granules */
    bool is_whole;
} region;

typedef struct tq_slab {
    struct tq_slab *next;
    char *memory;
    int allocations;
    int too_many; /* no hole takes this many granules */
    region regions[REGIONS];
    uint64_t used[GRANULES / WORD_BITS];
} tq_slab;

/* ---- Granules ---- */

static int granules_for(int64_t bytes) { return (int)((bytes - 1) / GRANULE_BYTES + 1); }
static int page_granules(void) { return granules_for(sysconf(_SC_PAGESIZE)); }
static int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

static char *address_of(const tq_slab *slab, int granule) {
    return slab->memory + (int64_t)granule * GRANULE_BYTES;
}

static void flip(tq_slab *slab, int first, int end) {
    for (int at = first; at < end; at++) {
        slab->used[at / WORD_BITS] ^= (uint64_t)1 << at % WORD_BITS;
    }
}

/* The first granule from `at` on that is used, or free; `end` if there is none before that. */
static int find(const tq_slab *slab, int at, int end, bool used) {
    for (; at < end; at += WORD_BITS - at % WORD_BITS) {
        const uint64_t word = slab->used[at / WORD_BITS];
        const uint64_t wanted = (used ? word : ~word) >> at % WORD_BITS;
        if (wanted) return at + __builtin_ctzll(wanted) < end ? at + __builtin_ctzll(wanted) : end;
    }
    return end;
}

/* The lowest place that fits, or -1. An allocation may outlive its neighbours, so a small one
 * starts on the next page if that keeps the pages that it touches within 1.5 times its size. */
static int find_room(const tq_slab *slab, int64_t bytes) {
    const int count = granules_for(bytes);
    const int page = page_granules();
    for (int first = find(slab, 0, GRANULES, false); first < GRANULES;) {
        const int end = find(slab, first, GRANULES, true);
        const int touched = round_up(first % page + count, page);
        if (touched > round_up(count, page) && 2 * (int64_t)touched * GRANULE_BYTES > 3 * bytes) {
            first = round_up(first, page);
        }
        if (end - first >= count) return first;
        first = find(slab, end, GRANULES, false);
    }
    return -1;
}

/* ---- Regions ---- */

static void advise(const tq_slab *slab, int first, int end, int advice) {
    madvise(address_of(slab, first), (size_t)(end - first) * GRANULE_BYTES, advice);
}

/* Advises on each unused small page that holds some of these granules. */
static void advise_holes(const tq_slab *slab, int first, int end, int advice) {
    const int page = page_granules();
    end = round_up(end, page);
    for (int at = first / page * page; (at = find(slab, at, end, false)) < end;) {
        const int start = round_up(at, page);
        at = find(slab, at, end, true);
        if (start < at / page * page) advise(slab, start, at / page * page, advice);
    }
}

/* The bytes by which a whole region passes 4/3 of what it holds. */
static int64_t excess_of(region self) {
    return self.is_whole ? REGION_BYTES - (int64_t)self.used * GRANULE_BYTES * 4 / 3 : 0;
}

static void set_region(tq_slabs *slabs, region *self, region to) {
    slabs->excess_bytes += excess_of(to) - excess_of(*self);
    slabs->used_bytes += (int64_t)(to.used - self->used) * GRANULE_BYTES;
    *self = to;
}

static void make_whole(tq_slabs *slabs, tq_slab *slab, int index) {
    const int first = index * REGION_GRANULES;
    advise(slab, first, first + REGION_GRANULES, MADV_HUGEPAGE);
    advise(slab, first, first + REGION_GRANULES, MADV_COLLAPSE);
    set_region(slabs, &slab->regions[index], (region){slab->regions[index].used, true});
}

/* Without MADV_NOHUGEPAGE the system would fill the holes again. MADV_FREE makes it break up the
 * huge page now; MADV_DONTNEED alone would only unmap a part, and free it when memory is short. */
static void split(tq_slabs *slabs, tq_slab *slab, int index) {
    const int first = index * REGION_GRANULES;
    advise(slab, first, first + REGION_GRANULES, MADV_NOHUGEPAGE);
    advise_holes(slab, first, first + REGION_GRANULES, MADV_FREE);
    advise_holes(slab, first, first + REGION_GRANULES, MADV_DONTNEED);
    set_region(slabs, &slab->regions[index], (region){slab->regions[index].used, false});
}

static void keep_to_budget(tq_slabs *slabs) {
    if (slabs->excess_bytes <= SPARE_BYTES) return;
    for (tq_slab *slab = slabs->first; slab; slab = slab->next) {
        for (int index = 0; index < REGIONS; index++) {
            if (excess_of(slab->regions[index]) > 0) split(slabs, slab, index);
        }
    }
}

/* Where the granules from `first` to `end` leave the region of the first. */
static int end_in_region(int first, int end) {
    const int edge = round_up(first + 1, REGION_GRANULES);
    return edge < end ? edge : end;
}

/* Until a region's worth is in use, pages stay small, so that a short cache takes only its own. */
static void occupy(tq_slabs *slabs, tq_slab *slab, int first, int end) {
    flip(slab, first, end);
    slab->allocations++;
    for (; first < end; first = end_in_region(first, end)) {
        region *own = &slab->regions[first / REGION_GRANULES];
        const bool was_empty = own->used == 0;
        set_region(slabs, own,
                   (region){own->used + end_in_region(first, end) - first, own->is_whole});
        if (!own->is_whole && (own->used >= REGION_GRANULES / 8 * 7 ||
                               (was_empty && slabs->used_bytes > REGION_BYTES))) {
            make_whole(slabs, slab, first / REGION_GRANULES);
        }
    }
}

static void vacate(tq_slabs *slabs, tq_slab *slab, int first, int end) {
    flip(slab, first, end);
    slab->allocations--;
    slab->too_many = GRANULES;
    for (; first < end; first = end_in_region(first, end)) {
        region *own = &slab->regions[first / REGION_GRANULES];
        set_region(slabs, own,
                   (region){own->used - (end_in_region(first, end) - first), own->is_whole});
        if (!own->is_whole) advise_holes(slab, first, end_in_region(first, end), MADV_DONTNEED);
    }
}

/* ---- Slabs ---- */

static void lock(tq_slabs *slabs) {
    const int64_t process = tq_process_id();
    while (atomic_exchange(&slabs->locked_in, process) == process) sched_yield();
}

static void unlock(tq_slabs *slabs) { atomic_store(&slabs->locked_in, 0); }

static char *map(int64_t bytes) {
    void *memory =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static tq_slab *open_slab(void) {
    tq_slab *slab = tq_system_allocate(NULL, sizeof *slab);
    char *mapped = slab ? map(SLAB_BYTES + REGION_BYTES) : NULL;
    if (!mapped) {
        tq_system_release(NULL, slab, sizeof *slab);
        return NULL;
    }
    const size_t before = -(uintptr_t)mapped % REGION_BYTES;
    if (before > 0) munmap(mapped, before);
    munmap(mapped + before + SLAB_BYTES, REGION_BYTES - before);
    *slab = (tq_slab){.memory = mapped + before, .too_many = GRANULES};
    advise(slab, 0, GRANULES, MADV_NOHUGEPAGE);
    return slab;
}

static void close_slab(tq_slabs *slabs, tq_slab *slab) {
    for (int index = 0; index < REGIONS; index++) {
        set_region(slabs, &slab->regions[index], (region){0, false});
    }
    munmap(slab->memory, SLAB_BYTES);
    tq_system_release(NULL, slab, sizeof *slab);
}

static void *take(tq_slabs *slabs, tq_slab *slab, int64_t bytes) {
    const int count = granules_for(bytes);
    if (count >= slab->too_many) return NULL;
    const int first = find_room(slab, bytes);
    if (first < 0) {
        slab->too_many = count;
        return NULL;
    }
    occupy(slabs, slab, first, first + count);
    keep_to_budget(slabs);
    return address_of(slab, first);
}

/* What is too large for a slab gets a mapping of its own, as malloc might keep it when freed. */
void *tq_slabs_allocate(tq_slabs *slabs, int64_t bytes) {
    if (bytes < LEAST_BYTES) return tq_system_allocate(NULL, (size_t)bytes);
    if (bytes > MOST_BYTES) return map(bytes);
    void *memory = NULL;
    lock(slabs);
    for (tq_slab **link = &slabs->first; !memory; link = &(*link)->next) {
        if (!*link) *link = open_slab();
        if (!*link) break;
        memory = take(slabs, *link, bytes);
    }
    unlock(slabs);
    return memory;
}

static void release_in_slab(tq_slabs *slabs, const char *memory, int64_t bytes) {
    lock(slabs);
    tq_slab **link = &slabs->first;
    while ((uintptr_t)memory - (uintptr_t)(*link)->memory >= SLAB_BYTES) link = &(*link)->next;
    tq_slab *slab = *link;
    const int first = (int)((memory - slab->memory) / GRANULE_BYTES);
    vacate(slabs, slab, first, first + granules_for(bytes));
    if (slab->allocations == 0) {
        *link = slab->next;
        close_slab(slabs, slab);
    }
    keep_to_budget(slabs);
    unlock(slabs);
}

void tq_slabs_release(tq_slabs *slabs, void *memory, int64_t bytes) {
    if (bytes < LEAST_BYTES) {
        tq_system_release(NULL, memory, (size_t)bytes);
    } else if (bytes > MOST_BYTES) {
        munmap(memory, (size_t)bytes);
    } else {
        release_in_slab(slabs, memory, bytes);
    }
}

#else
void *tq_slabs_allocate(tq_slabs *slabs, int64_t bytes) {
    return tq_system_allocate(slabs, (size_t)bytes);
}

void tq_slabs_release(tq_slabs *slabs, void *memory, int64_t bytes) {
    tq_system_release(slabs, memory, (size_t)bytes);
}
#endif
