#include "tensors.h"

#include <stdlib.h>
#include <string.h>

static host_object types[2];
host_buffer_type *const plain_type = (host_buffer_type *)&types[0];
host_buffer_type *const cache_type = (host_buffer_type *)&types[1];

static host_buffer_type *type_of(const tensor *t) {
    host_buffer *buffer = owner_of(t)->buffer;
    return buffer ? WORD(buffer, BUFFER_TYPE) : NULL;
}

bool is_in_our_memory(const tensor *t) {
    return type_of(t) == plain_type || type_of(t) == cache_type;
}
side *side_of(const tensor *t) { return t && type_of(t) == cache_type ? owner_of(t)->extra : NULL; }

int64_t cache_layer_of(const tensor *t, int *kind) {
    static const char prefixes[SIDES][10] = {[KEYS] = "cache_k_l", [VALUES] = "cache_v_l"};
    const char *name = owner_of(t)->name;
    for (*kind = 0; *kind < SIDES; ++*kind) {
        if (strncmp(name, prefixes[*kind], sizeof *prefixes - 1) != 0) continue;
        char *end;
        const int64_t index = strtoll(name + sizeof *prefixes - 1, &end, 10);
        return *end ? -1 : index;
    }
    return -1;
}
