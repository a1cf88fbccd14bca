/* Allocates and releases at random, in tides. No live byte may change when the memory around it is
 * given back, and what is resident has to follow what is in use. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "platform/slabs.h"
#include "support/numbers.h"

enum { SLOTS = 4096, TIDES = 6, CHANGES = 2 * SLOTS };

#define ALLOWANCE ((int64_t)10 << 20) /* the slabs' spare, and 2 MiB for their own books */

typedef struct piece {
    unsigned char *memory;
    int64_t bytes;
} piece;

static void require(bool condition, const char *what) {
    if (condition) return;
    printf("FAILED: %s\n", what);
    exit(1);
}

static int64_t resident_bytes(void) {
    long long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    require(file && fscanf(file, "%*d %lld", &pages) == 1 && fclose(file) == 0, "reading statm");
    return pages * sysconf(_SC_PAGESIZE);
}

/* Mostly a few pages, where the edges count, and now and then more than a slab takes. */
static int64_t draw_bytes(uint64_t *random) {
    const int kind = (int)(random_bits(random) % 1024);
    const uint64_t most = kind == 0 ? 6 << 20 : kind < 64 ? 1 << 19 : 1 << 14;
    return 5500 + (int64_t)(random_bits(random) % most);
}

static void release(tq_slabs *slabs, piece *own, int slot) {
    const bool is_intact = own->memory[0] == slot % 255 + 1 &&
                           memcmp(own->memory, own->memory + 1, (size_t)own->bytes - 1) == 0;
    require(is_intact, "a live byte has changed");
    tq_slabs_release(slabs, own->memory, own->bytes);
    *own = (piece){0};
}

int main(void) {
    static piece pieces[SLOTS];
    tq_slabs slabs = {0};
    uint64_t random = 1;
    const int64_t start = resident_bytes();
    int64_t used = 0;
    for (int change = 0; change < TIDES * CHANGES; change++) {
        const bool is_rising = change / CHANGES % 2 == 0;
        const int slot = (int)(random_bits(&random) % SLOTS);
        piece *own = &pieces[slot];
        used -= own->bytes;
        if (own->memory) release(&slabs, own, slot);
        if (is_rising) {
            own->bytes = draw_bytes(&random);
            own->memory = tq_slabs_allocate(&slabs, own->bytes);
            require(own->memory, "out of memory");
            memset(own->memory, slot % 255 + 1, (size_t)own->bytes);
            used += own->bytes;
        }
        if (change % 256 == 0) {
            require(resident_bytes() - start <= used + used / 2 + ALLOWANCE,
                    "too much is resident");
        }
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        if (pieces[slot].memory) release(&slabs, &pieces[slot], slot);
    }
    require(!slabs.first && !slabs.used_bytes && !slabs.excess_bytes, "the slabs are not empty");
    return 0;
}
