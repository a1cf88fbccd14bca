/* The plug-in's entry. Its device calls itself a GPU, so that llama.cpp gives it the layers and
 * their cache. It refuses the weights, which so stay in the CPU's buffers, mapped and repacked. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend.h"
#include "buffer.h"
#include "models.h"
#include "report.h"

static host_object registry, device;

/* The loader asks whether a weight may live here by giving it an empty buffer of our type. So does
 * --fit for the cache, which may. */
static bool is_probed_weight(const tensor *t) {
    return t && is_in_our_memory(t) && WORD(owner_of(t)->buffer, BUFFER_SIZE) == 0 &&
           strncmp(owner_of(t)->name, "cache_", strlen("cache_")) != 0;
}

/* The scheduler asks us first, so BLAS would never get the products that it gets without us. */
static bool is_for_accelerator(const tensor *node) {
    if (node->op != host.multiply || side_of(node->src[0]) || side_of(node->src[1])) return false;
    host_buffer *weights = owner_of(node->src[0])->buffer;
    for (size_t i = 0; weights && i < ggml.backend_dev_count(); i++) {
        host_device *other = ggml.backend_dev_get(i);
        if (ggml.backend_dev_type(other) == HOST_ACCELERATOR &&
            ggml.backend_dev_supports_buft(other, WORD(weights, BUFFER_TYPE)) &&
            ggml.backend_dev_supports_op(other, node)) {
            return true;
        }
    }
    return false;
}

static bool takes_node(host_device *self, const tensor *node) {
    for (int i = 0; !is_view(node) && i < HOST_SOURCES; i++) {
        if (!is_probed_weight(node->src[i])) continue;
        notice_loading(self);
        return false;
    }
    return ggml.backend_dev_supports_op(host.cpu, node) && !is_for_accelerator(node);
}

static bool takes_type(host_device *self, host_buffer_type *type) {
    (void)self;
    return type == cache_type || ggml.backend_dev_supports_buft(host.cpu, type);
}

static const char *device_name(host_device *self) {
    (void)self;
    return "TQ";
}

static const char *description(host_device *self) {
    (void)self;
    return "turboquant-c's KV cache, on the CPU";
}

static enum ggml_backend_dev_type kind(host_device *self) {
    (void)self;
    return HOST_GPU;
}

static host_buffer_type *buffer_type(host_device *self) {
    (void)self;
    return plain_type;
}

/* Not 0, which makes --fit pass a device over. */
static void memory(host_device *self, size_t *free_bytes, size_t *total) {
    (void)self;
    *free_bytes = *total = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

static void properties(host_device *self, struct ggml_backend_dev_props *props) {
    ggml.backend_dev_get_props(host.cpu, props);
    props->name = device_name(self);
    props->description = description(self);
    props->type = kind(self);
    props->caps.buffer_from_host_ptr = false;
    memory(self, &props->memory_free, &props->memory_total);
}

static const char *registry_name(host_registry *self) {
    (void)self;
    return "TQ";
}

static size_t device_count(host_registry *self) {
    (void)self;
    return 1;
}

static host_device *device_at(host_registry *self, size_t index) {
    (void)self, (void)index;
    return (host_device *)&device;
}

static void describe_objects(void) {
    memcpy(&registry, &host.api, sizeof host.api);
    WORD(&registry, REGISTRY_NAME) = registry_name;
    WORD(&registry, REGISTRY_COUNT) = device_count;
    WORD(&registry, REGISTRY_DEVICE) = device_at;
    WORD(&registry, REGISTRY_FUNCTION) = backend_function;
    WORD(&device, DEVICE_NAME) = device_name;
    WORD(&device, DEVICE_DESCRIPTION) = description;
    WORD(&device, DEVICE_MEMORY) = memory;
    WORD(&device, DEVICE_KIND) = kind;
    WORD(&device, DEVICE_PROPERTIES) = properties;
    WORD(&device, DEVICE_START) = start_backend;
    WORD(&device, DEVICE_BUFFER_TYPE) = buffer_type;
    WORD(&device, DEVICE_TAKES_NODE) = takes_node;
    WORD(&device, DEVICE_TAKES_TYPE) = takes_type;
    WORD(&device, DEVICE_REGISTRY) = (host_registry *)&registry;
    describe_buffer_types((host_device *)&device);
}

static bool start(void) {
    if (context) return true;
    if (!find_host()) return false;
    describe_objects();
    follow_host_threads();
    const tq_context_options options = {.size = sizeof options, .threads = 1};
    tq_error error;
    return tq_context_create(&options, &context, &error) == TQ_OK || report("%s", error.message);
}

/* ggml calls this each time that it loads us, and reports a NULL. */
__attribute__((visibility("default"))) host_registry *ggml_backend_init(void); /* NOLINT */

host_registry *ggml_backend_init(void) {
    if (!start()) return NULL;
    expect_main_model();
    const char *given = getenv("TURBOQUANT_LLAMA_MEASURE");
    if (given && *given) {
        char *path = strdup(given);
        unsetenv("TURBOQUANT_LLAMA_MEASURE"); /* once is enough */
        /* The program was started for this alone, and would go on to report success. */
        if (!path || !write_profile_of((host_device *)&device, path)) exit(EXIT_FAILURE);
        free(path);
    }
    return (host_registry *)&registry;
}
