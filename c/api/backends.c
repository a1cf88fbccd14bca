#include "api/backends.h"

#include <string.h>

#include "api/checks.h"
#include "cpu/backend.h"
#include "platform/system.h"

#ifdef _WIN32
#define MODULE_SUFFIX ".dll"
#else
#define MODULE_SUFFIX ".so" /* also on macOS, as CMake names modules */
#endif

#define PATH_CAPACITY 4096

static const struct {
    const char *name;
    const char *build_option;
} gpus[] = {{"cuda", "TQ_CUDA"}, {"hip", "TQ_HIP"}, {"metal", "TQ_METAL"}};

enum { GPU_COUNT = sizeof gpus / sizeof *gpus };

const char *tq_backend_name(int32_t index) {
    if (index < 0) return NULL;
    if (index < TQ_CPU_BACKENDS) return tq_cpu_backend_name(index);
    return index < TQ_CPU_BACKENDS + GPU_COUNT ? gpus[index - TQ_CPU_BACKENDS].name : NULL;
}

/* Keeps a name from reaching outside the modules' folder. */
static bool is_module_name(const char *name) {
    const size_t length = strlen(name);
    return length < TQ_BACKEND_NAME_CAPACITY &&
           strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-") == length;
}

static bool find_module_in(const char *folder, const char *name, char path[PATH_CAPACITY]) {
    const int length =
        snprintf(path, PATH_CAPACITY, "%s/libturboquant-%s" MODULE_SUFFIX, folder, name);
    return length < PATH_CAPACITY && tq_file_exists(path);
}

static bool find_module(const char *name, char path[PATH_CAPACITY]) {
    if (!is_module_name(name)) return false;
    const char *chosen = tq_trusted_variable("TURBOQUANT_MODULE_PATH");
    if (chosen && *chosen && find_module_in(chosen, name, path)) return true;
    char folder[PATH_CAPACITY];
    return tq_own_folder(folder, sizeof folder) && find_module_in(folder, name, path);
}

static tq_status explain_absence(const char *name, tq_error *error) {
    for (int i = 0; i < GPU_COUNT; i++) {
        if (strcmp(name, gpus[i].name) != 0) continue;
        return TQ_FAIL(error, TQ_ERROR_UNAVAILABLE,
                       "back end '%s' was not built: libturboquant-%s" MODULE_SUFFIX
                       " is neither beside the library nor in TURBOQUANT_MODULE_PATH. To build it, "
                       "run `pip install . -Ccmake.define.%s=ON` in a clone, or give CMake -D%s=ON",
                       name, name, gpus[i].build_option, gpus[i].build_option);
    }
    tq_name_list valid = {0};
    for (int32_t i = 0; tq_backend_name(i); i++) tq_list_name(&valid, tq_backend_name(i));
    return TQ_FAIL(error, TQ_ERROR_ARGUMENT, "unknown back end '%.64s'; the back ends are %s", name,
                   valid.text);
}

static tq_status load_module(const char *name, const tq_backend **backend, tq_error *error) {
    char path[PATH_CAPACITY];
    if (!find_module(name, path)) return explain_absence(name, error);
    char reason[400];
    const tq_symbol entry = tq_load_symbol(path, TQ_MODULE_ENTRY, reason, sizeof reason);
    if (!entry) {
        return TQ_FAIL(error, TQ_ERROR_UNAVAILABLE, "back end '%s' does not load: %s", name,
                       reason);
    }
    *backend = ((tq_module_entry)entry)();
    if ((*backend)->version == TQ_BACKEND_VERSION) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_UNAVAILABLE, "%.400s belongs to another release", path);
}

tq_status tq_find_backend(const char **name, const tq_backend **backend, tq_error *error) {
    if (!*name) *name = tq_best_cpu_backend();
    for (int i = 0; i < TQ_CPU_BACKENDS; i++) {
        if (strcmp(*name, tq_cpu_backend_name(i)) != 0) continue;
        *backend = tq_cpu_backend();
        return TQ_OK;
    }
    return load_module(*name, backend, error);
}
