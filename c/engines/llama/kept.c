#include "kept.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <utime.h>

#include "report.h"

#ifdef __APPLE__
#define HOME_CACHES "/Library/Caches"
#else
#define HOME_CACHES "/.cache"
#endif

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Another release or text might measure otherwise, so each has files of its own. Names have the
 * form of the Python package's, which removes the least used. */
static bool find_path(const identity *id, char path[PATH_MAX]) {
    const char *root = variable("TURBOQUANT_CACHE"), *within = "";
    if (!root) root = variable("XDG_CACHE_HOME"), within = "/turboquant-c";
    if (!root) root = variable("HOME"), within = HOME_CACHES "/turboquant-c";
    uint64_t rest = digest(id->settings, tq_version(), strlen(tq_version()));
    rest = digest(rest, tq_profile_text(), strlen(tq_profile_text()));
    return root && snprintf(path, PATH_MAX, "%s%s/profiles/%016" PRIx64 "%016" PRIx64 ".tqp", root,
                            within, id->weights, rest) < PATH_MAX;
}

tq_profile *load_kept_profile(tq_context *context, const identity *id) {
    char path[PATH_MAX];
    tq_profile *profile = NULL;
    if (find_path(id, path) && tq_profile_load_file(context, path, &profile, NULL) == TQ_OK) {
        utime(path, NULL);
        return profile;
    }
    return NULL;
}

static void make_folders(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

void keep_profile(const tq_profile *profile, const identity *id) {
    char path[PATH_MAX];
    tq_error error = {.message = "set TURBOQUANT_CACHE to a folder"};
    if (find_path(id, path)) {
        make_folders(path);
        if (tq_profile_save_file(profile, path, &error) == TQ_OK) return;
    }
    announce("the profile cannot be kept for the next run: %s", error.message);
}
