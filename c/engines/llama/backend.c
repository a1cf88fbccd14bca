#include "backend.h"

#include <stdlib.h>
#include <string.h>

#include "graph.h"

#define SET_THREADS "ggml_backend_set_n_threads"
#define SET_POOL "ggml_backend_cpu_set_threadpool"
#define SET_ABORT "ggml_backend_set_abort_callback"

typedef struct backend {
    host_object object; /* first, so that the host's pointer is ours */
    engine engine;
    host_pool *own_pool; /* for a host that has none */
    int own_threads;
} backend;

/* ---- Threads ---- */

/* Before each graph, llama.cpp gives its pool to its CPU back end alone, and then tells every back
 * end the number of threads. We listen in, since that pool has the user's mask and priority. */
static _Thread_local host_pool *overheard_pool;
static void *(*find_in_cpu)(host_registry *, const char *);
static void (*give_pool)(host_backend *, host_pool *);

static void overhear_pool(host_backend *cpu, host_pool *pool) {
    overheard_pool = pool;
    give_pool(cpu, pool);
}

static void *find_and_listen(host_registry *registry, const char *name) {
    return strcmp(name, SET_POOL) == 0 ? (void *)overhear_pool : find_in_cpu(registry, name);
}

void follow_host_threads(void) {
    host_registry *cpu = ggml.backend_dev_backend_reg(host.cpu);
    if (WORD(cpu, REGISTRY_FUNCTION) == find_and_listen) return;
    give_pool = (void (*)(host_backend *, host_pool *))cpu_function(SET_POOL);
    find_in_cpu = WORD(cpu, REGISTRY_FUNCTION);
    WORD(cpu, REGISTRY_FUNCTION) = find_and_listen;
}

static void free_pool(host_pool *pool) {
    ((void (*)(host_pool *))cpu_function("ggml_threadpool_free"))(pool);
}

static void replace_own_pool(backend *b, host_pool *pool) {
    give_pool(b->engine.cpu, pool);
    if (b->own_pool) free_pool(b->own_pool);
    b->own_pool = pool;
}

static void set_threads(host_backend *object, int threads) {
    backend *b = (backend *)object;
    ((void (*)(host_backend *, int))cpu_function(SET_THREADS))(b->engine.cpu, threads);
    if (!overheard_pool && threads > b->own_threads) {
        b->own_threads = threads;
        struct ggml_threadpool_params parameters = ggml.threadpool_params_default(threads);
        replace_own_pool(b, ((host_pool * (*)(struct ggml_threadpool_params *))
                                 cpu_function("ggml_threadpool_new"))(&parameters));
    }
    give_pool(b->engine.cpu, overheard_pool ? overheard_pool : b->own_pool);
    overheard_pool = NULL;
}

/* ---- The object ---- */

static void set_abort(host_backend *object, bool (*should_stop)(void *), void *user) {
    ((void (*)(host_backend *, bool (*)(void *), void *))cpu_function(SET_ABORT))(
        ((backend *)object)->engine.cpu, should_stop, user);
}

void *backend_function(host_registry *registry, const char *name) {
    (void)registry;
    if (strcmp(name, SET_THREADS) == 0) return (void *)set_threads;
    return strcmp(name, SET_ABORT) == 0 ? (void *)set_abort : NULL;
}

static enum ggml_status compute(host_backend *object, host_graph *graph) {
    return run_graph(&((backend *)object)->engine, graph);
}

static const char *name_of(host_backend *object) {
    (void)object;
    return "TQ";
}

static void free_backend(host_backend *object) {
    backend *b = (backend *)object;
    ggml.backend_free(b->engine.cpu); /* first: the host may have freed its pool already */
    if (b->own_pool) free_pool(b->own_pool);
    free(b->engine.calls.memory);
    free(b);
}

host_backend *start_backend(host_device *device, const char *parameters) {
    (void)parameters;
    static uint8_t id[16] = "turboquant-c";
    backend *b = calloc(1, sizeof *b);
    if (b) b->engine.cpu = ggml.backend_dev_init(host.cpu, NULL);
    if (!b || !b->engine.cpu) {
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
