#include "buffer.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "mapping.h"
#include "report.h"
#include "state.h"

#define MIB 1048576.0

typedef struct arena {
    uint8_t *base;
    size_t bytes;
    widths widths;
    tensor *last_keys; /* a layer's values follow its keys, unless attention is latent */
    int64_t cells;
    int64_t key_tensors;
    layer **layers;
    size_t layer_count;
    history *history;
    bool is_announced;
} arena;

static arena *arena_of(host_buffer *buffer) { return WORD(buffer, BUFFER_CONTEXT); }

widths *widths_for(const tensor *side_tensor) {
    return &arena_of(owner_of(side_tensor)->buffer)->widths;
}

void announce_cache(const tensor *t) {
    arena *a = arena_of(owner_of(t)->buffer);
    if (a->is_announced || a->widths.is_measuring) return;
    a->is_announced = true;
    int64_t compressed = 0, code_bytes = 0, row_bytes = 0; /* of a page, in all the layers */
    for (size_t i = 0; i < a->layer_count; i++) {
        const layer *l = a->layers[i];
        if (!is_compressed(l)) continue;
        compressed++;
        code_bytes += l->page_bytes;
        row_bytes += page_row_bytes(&l->sides[KEYS]) + page_row_bytes(&l->sides[VALUES]);
    }
    if (compressed == 0) {
        announce("none of this cache's %" PRId64 " layers can be compressed", a->key_tensors);
        return;
    }
    const layer *first = a->layers[0];
    const double saving = (double)(row_bytes - code_bytes) / MIB, stock = (double)a->bytes / MIB;
    const double sealed = fmax(0, (double)(first->stream_pages - usual_held_pages(a->history)));
    const double held = fmin(sealed, (double)most_held_pages(a->history));
    announce("active on %" PRId64 " of this cache's %" PRId64 " layers, at %.2f bits a value: "
             "%" PRId64 " cells take %.1f MiB when full, not %.1f, and at most %.1f more for each "
             "conversation",
             compressed, a->key_tensors, 16 * (double)code_bytes / (double)row_bytes, a->cells,
             stock - (double)first->stream_count * sealed * saving, stock, held * saving);
}

/* ---- Tensors arrive ---- */

static enum ggml_status add_layer(host_buffer *buffer, int64_t index, tensor *keys,
                                  tensor *values) {
    arena *a = arena_of(buffer);
    if (!open_widths(&a->widths)) return HOST_FAILED;
    if (!has_widths(&a->widths, index) || keys->ne[1] % PAGE != 0) return HOST_SUCCESS;
    if (a->layer_count != 0 && (keys->ne[1] != a->layers[0]->stream_pages * PAGE ||
                                keys->ne[2] != a->layers[0]->stream_count)) {
        return HOST_SUCCESS; /* it cannot share the history */
    }
    if (keys->type != HOST_F16 || values->type != HOST_F16) {
        report("the cache's types have to stay f16, which the plug-in then compresses: drop -ctk "
               "and -ctv");
        return HOST_FAILED;
    }
    if (!check_row_widths(&a->widths, index, keys->ne[0], values->ne[0])) return HOST_FAILED;

    if (!a->history) a->history = create_history(keys->ne[2], keys->ne[1]);
    if (!a->history) return HOST_NO_MEMORY;
    layer **layers = (layer **)realloc((void *)a->layers, (a->layer_count + 1) * sizeof *layers);
    if (!layers) return HOST_NO_MEMORY;
    a->layers = layers;
    layer *added =
        create_layer(index, keys->ne[2], keys->ne[1], (void *[]){keys->data, values->data},
                     (int64_t[]){(int64_t)keys->nb[1], (int64_t)values->nb[1]});
    if (!added) return HOST_NO_MEMORY;
    added->history = a->history;
    added->is_first = a->layer_count == 0;
    a->layers[a->layer_count++] = added;
    keys->extra = &added->sides[KEYS];
    values->extra = &added->sides[VALUES];
    WORD(buffer, BUFFER_TYPE) = cache_type;
    return HOST_SUCCESS;
}

static enum ggml_status add_tensor(host_buffer *buffer, tensor *t) {
    arena *a = arena_of(buffer);
    /* The host would fill it while copying inputs to the device, and ours needs no copies. */
    if (strncmp(t->name, "moe_cache", strlen("moe_cache")) == 0) {
        report(
            "the MoE cache is for GPUs, and the experts are in this memory already: turn it off");
        return HOST_FAILED;
    }
    int kind;
    const int64_t index = t->view_src ? -1 : cache_layer_of(t, &kind);
    if (index < 0) return HOST_SUCCESS;
    if (kind == KEYS) {
        a->last_keys = t;
        a->cells = t->ne[1] * t->ne[2];
        a->key_tensors++;
        return HOST_SUCCESS;
    }
    tensor *keys = a->last_keys;
    const bool is_pair = keys && cache_layer_of(keys, &kind) == index && keys->ne[1] == t->ne[1] &&
                         keys->ne[2] == t->ne[2];
    return is_pair ? add_layer(buffer, index, keys, t) : HOST_SUCCESS;
}

/* ---- The host's reads and writes ---- */

static int64_t offset_in(const side *s, const tensor *t) { return (uint8_t *)t->data - s->rows; }

static void fill_tensor(host_buffer *buffer, tensor *t, uint8_t value, size_t at, size_t bytes) {
    (void)buffer;
    side *s = side_of(t);
    if (s) {
        write_bytes(s, offset_in(s, t) + (int64_t)at, (int64_t)bytes, NULL, value);
    } else {
        memset((uint8_t *)t->data + at, value, bytes);
    }
}

static void set_tensor(host_buffer *buffer, tensor *t, const void *from, size_t at, size_t bytes) {
    (void)buffer;
    side *s = side_of(t);
    if (s) {
        write_bytes(s, offset_in(s, t) + (int64_t)at, (int64_t)bytes, from, 0);
    } else {
        memcpy((uint8_t *)t->data + at, from, bytes);
    }
}

static void get_tensor(host_buffer *buffer, const tensor *t, void *to, size_t at, size_t bytes) {
    (void)buffer;
    side *s = side_of(t);
    if (s) {
        read_bytes(s, offset_in(s, t) + (int64_t)at, (int64_t)bytes, to);
    } else {
        memcpy(to, (uint8_t *)t->data + at, bytes);
    }
}

/* Serves the copy of a whole stream. The host makes any other by reading and writing. */
static bool copy_tensor(host_buffer *buffer, const tensor *from, tensor *to) {
    (void)buffer;
    side *s = side_of(to);
    if (!s || side_of(from) != s) return false;
    const int64_t stream_bytes = s->layer->stream_pages * page_row_bytes(s);
    const int64_t source = offset_in(s, from), target = offset_in(s, to);
    if ((int64_t)ggml.nbytes(to) != stream_bytes || source % stream_bytes ||
        target % stream_bytes) {
        return false;
    }
    if (source != target) copy_stream(s, source / stream_bytes, target / stream_bytes);
    return true;
}

static void clear_buffer(host_buffer *buffer, uint8_t value) {
    arena *a = arena_of(buffer);
    for (size_t i = 0; i < a->layer_count; i++) {
        for (int64_t s = 0; s < a->layers[i]->stream_count; s++) keep_pages(a->layers[i], s, 0);
    }
    give_back(a->base, a->bytes);
    if (value) memset(a->base, value, a->bytes);
}

/* ---- Buffers ---- */

static void *base_of(host_buffer *buffer) { return arena_of(buffer)->base; }

static void free_buffer(host_buffer *buffer) {
    arena *a = arena_of(buffer);
    for (size_t i = 0; i < a->layer_count; i++) destroy_layer(a->layers[i]);
    free((void *)a->layers);
    destroy_history(a->history);
    close_widths(&a->widths);
    unmap(a->base, a->bytes);
    free(a);
}

static host_buffer *allocate_buffer(host_buffer_type *type, size_t bytes) {
    arena *a = calloc(1, sizeof *a);
    if (a) *a = (arena){.base = map_zeros(bytes), .bytes = bytes};
    if (!a || !a->base) {
        report("cannot reserve %.0f MiB of addresses: %s", (double)bytes / MIB, strerror(errno));
        free(a);
        return NULL;
    }
    /* The host has to allocate the object, and makes a blank one for a size of 0. */
    host_buffer *buffer = ggml.backend_buft_alloc_buffer(type, 0);
    WORD(buffer, BUFFER_FREE) = free_buffer;
    WORD(buffer, BUFFER_BASE) = base_of;
    WORD(buffer, BUFFER_ADD) = add_tensor;
    WORD(buffer, BUFFER_FILL) = fill_tensor;
    WORD(buffer, BUFFER_SET) = set_tensor;
    WORD(buffer, BUFFER_GET) = get_tensor;
    WORD(buffer, BUFFER_COPY) = copy_tensor;
    WORD(buffer, BUFFER_CLEAR) = clear_buffer;
    WORD(buffer, BUFFER_CONTEXT) = a;
    WORD(buffer, BUFFER_SIZE) = bytes;
    return buffer;
}

static const char *name_of(host_buffer_type *type) { return type == cache_type ? "TQ_KV" : "TQ"; }
static bool is_ordinary(host_buffer_type *type) { return type == plain_type; }

static size_t alignment_of(host_buffer_type *type) {
    (void)type;
    return 64;
}

void describe_buffer_types(host_device *device) {
    host_buffer_type *const types[] = {plain_type, cache_type};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        WORD(types[i], TYPE_NAME) = name_of;
        WORD(types[i], TYPE_ALLOCATE) = allocate_buffer;
        WORD(types[i], TYPE_ALIGNMENT) = alignment_of;
        WORD(types[i], TYPE_IS_HOST) = is_ordinary;
        WORD(types[i], TYPE_DEVICE) = device;
    }
}
