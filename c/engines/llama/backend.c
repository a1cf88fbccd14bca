#include "backend.h"

#include <stdlib.h>
#include <string.h>

#include "graph.h"

#define SET_THREADS "ggml_backend_set_n_threads"
#define SET_ABORT "ggml_backend_set_abort_callback"

typedef struct backend {
    host_object object; /* first, so that the host's pointer is ours */
    host_backend *cpu;
    host_pool *pool; /* llama.cpp gives its own to the CPU back end alone */
    int pool_threads;
    attention_calls calls;
} backend;

static void replace_pool(backend *b, host_pool *pool) {
    ((void (*)(host_backend *, host_pool *))cpu_function("ggml_backend_cpu_set_threadpool"))(b->cpu,
                                                                                             pool);
    if (b->pool) ((void (*)(host_pool *))cpu_function("ggml_threadpool_free"))(b->pool);
    b->pool = pool;
}

static void set_threads(host_backend *object, int threads) {
    backend *b = (backend *)object;
    ((void (*)(host_backend *, int))cpu_function(SET_THREADS))(b->cpu, threads);
    if (threads <= b->pool_threads) return;
    b->pool_threads = threads;
    struct ggml_threadpool_params parameters = ggml.threadpool_params_default(threads);
    replace_pool(b, ((host_pool * (*)(struct ggml_threadpool_params *))
                         cpu_function("ggml_threadpool_new"))(&parameters));
}

static void set_abort(host_backend *object, bool (*should_stop)(void *), void *user) {
    ((void (*)(host_backend *, bool (*)(void *), void *))cpu_function(SET_ABORT))(
        ((backend *)object)->cpu, should_stop, user);
}

void *backend_function(host_registry *registry, const char *name) {
    (void)registry;
    if (strcmp(name, SET_THREADS) == 0) return (void *)set_threads;
    return strcmp(name, SET_ABORT) == 0 ? (void *)set_abort : NULL;
}

static enum ggml_status compute(host_backend *object, host_graph *graph) {
    backend *b = (backend *)object;
    return run_graph(b->cpu, graph, &b->calls);
}

static const char *name_of(host_backend *object) {
    (void)object;
    return "TQ";
}

static void free_backend(host_backend *object) {
    backend *b = (backend *)object;
    replace_pool(b, NULL);
    ggml.backend_free(b->cpu);
    free(b->calls.memory);
    free(b);
}

host_backend *start_backend(host_device *device, const char *parameters) {
    (void)parameters;
    static uint8_t id[16] = "turboquant-c";
    backend *b = calloc(1, sizeof *b);
    if (b) b->cpu = ggml.backend_dev_init(host.cpu, NULL);
    if (!b || !b->cpu) {
        free(b);
        return NULL;
    }
    WORD(b, BACKEND_ID) = &id;
    WORD(b, BACKEND_NAME) = name_of;
    WORD(b, BACKEND_FREE) = free_backend;
    WORD(b, BACKEND_COMPUTE) = compute;
    WORD(b, BACKEND_DEVICE) = device;
    return (host_backend *)b;
}
