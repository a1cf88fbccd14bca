#include "files/file.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "api/checks.h"
#include "backend/error.h"
#include "platform/system.h"

#define NAME_ATTEMPTS 1000
#define FOLDERS_REMEMBERED 256
#define TEMPORARY_START ".tq-"
#define TEMPORARY_END ".tmp"

/* Reports errno. */
static tq_status io_failure(const char *action, const char *path, tq_error *error) {
    const int cause = errno;
    char text[128];
    tq_system_error_text(cause, text, sizeof text);
    tq_describe_error(error, TQ_ERROR_IO, "cannot %s %.340s: %s", action, path, text);
    if (error) error->system_error = cause;
    return TQ_ERROR_IO;
}

/* A pipe could block for ever, and renaming over a device would remove it. */
static tq_status refuse_special(tq_file_kind kind, const char *action, const char *path,
                                tq_error *error) {
    if (kind == TQ_FILE_FOLDER) {
        errno = EISDIR;
        return io_failure(action, path, error);
    }
    if (kind != TQ_FILE_SPECIAL) return TQ_OK;
    tq_describe_error(error, TQ_ERROR_IO, "cannot %s %.340s: it is not a regular file", action,
                      path);
    if (error) error->system_error = EINVAL;
    return TQ_ERROR_IO;
}

tq_status tq_input_open(tq_input_file *file, const char *path, tq_error *error) {
    TQ_TRY(refuse_special(tq_system_kind(path), "read", path, error));
    *file = (tq_input_file){.stream = tq_system_open(path), .path = path};
    if (!file->stream) return io_failure("read", path, error);
    file->bytes = tq_system_size(file->stream);
    if (file->bytes >= 0) return TQ_OK;
    const tq_status status = io_failure("read", path, error);
    tq_input_close(file);
    return status;
}

tq_status tq_input_read(const tq_input_file *file, int64_t offset, void *to, int64_t bytes,
                        tq_error *error) {
    if (!tq_system_seek(file->stream, offset)) return io_failure("read", file->path, error);
    if (fread(to, 1, (size_t)bytes, file->stream) == (size_t)bytes) return TQ_OK;
    if (ferror(file->stream)) return io_failure("read", file->path, error);
    return TQ_FAIL(error, TQ_ERROR_FILE, "the file was cut short while it was being read");
}

void tq_input_close(const tq_input_file *file) { (void)fclose(file->stream); }

static bool is_temporary(const char *name) {
    if (strncmp(name, TEMPORARY_START, strlen(TEMPORARY_START)) != 0) return false;
    const char *numbers = name + strlen(TEMPORARY_START);
    return strcmp(numbers + strspn(numbers, "0123456789-"), TEMPORARY_END) == 0;
}

/* Listing a large folder takes far longer than a save, so each process clears a folder once: a
 * writer that was killed is followed by a new one. Folders are remembered by a hash, FNV-1a. */
static void remove_abandoned_once(const char *target) {
    static _Atomic uint32_t cleared[FOLDERS_REMEMBERED];
    uint32_t hash = 2166136261U ^ (uint32_t)tq_process_id();
    const size_t length = tq_system_folder_length(target);
    for (size_t i = 0; i < length; i++) hash = (hash ^ (uint8_t)target[i]) * 16777619U;
    if (atomic_exchange(&cleared[hash % FOLDERS_REMEMBERED], hash) != hash) {
        tq_system_remove_abandoned(target, is_temporary);
    }
}

/* Creates the file under a free name, or gives one to a file that has none. The name does not
 * repeat the target's, which may be as long as a name can be. */
static bool take_temporary_name(tq_output_file *file) {
    const int folder = (int)tq_system_folder_length(file->target);
    for (int attempt = 0; attempt < NAME_ATTEMPTS; attempt++) {
        const int length = snprintf(file->temporary, sizeof file->temporary,
                                    "%.*s" TEMPORARY_START "%ld-%d" TEMPORARY_END, folder,
                                    file->target, (long)tq_process_id(), attempt);
        if (length >= (int)sizeof file->temporary) {
            errno = ENAMETOOLONG;
            break;
        }
        if (!file->stream) {
            file->stream = tq_system_create(file->temporary, file->target);
            if (file->stream) return true;
        } else if (tq_system_name(file->stream, file->temporary)) {
            return true;
        }
        if (errno != EEXIST) break;
    }
    file->temporary[0] = 0;
    return false;
}

tq_status tq_output_open(tq_output_file *file, const char *path, tq_error *error) {
    TQ_TRY(refuse_special(tq_system_kind(path), "write", path, error));
    if (!tq_system_resolve(path, file->target)) return io_failure("write", path, error);
    (void)snprintf(file->path, sizeof file->path, "%s", path);
    remove_abandoned_once(file->target);
    file->temporary[0] = 0;
    file->stream = tq_system_create_unnamed(file->target);
    if (file->stream || take_temporary_name(file)) return TQ_OK;
    return io_failure("write", path, error);
}

tq_status tq_output_write(const tq_output_file *file, const void *from, int64_t bytes,
                          tq_error *error) {
    if (fwrite(from, 1, (size_t)bytes, file->stream) == (size_t)bytes) return TQ_OK;
    return io_failure("write", file->path, error);
}

static bool reach_disk(tq_output_file *file) {
    errno = EIO; /* for a write that failed earlier */
    return !ferror(file->stream) && fflush(file->stream) == 0 && tq_system_sync(file->stream) &&
           (file->temporary[0] || take_temporary_name(file));
}

tq_status tq_output_close(tq_output_file *file, tq_status status, tq_error *error) {
    if (status == TQ_OK && !reach_disk(file)) status = io_failure("write", file->path, error);
    if (status != TQ_OK) {
        (void)fclose(file->stream);
    } else if (!tq_system_replace(file->stream, file->temporary, file->target)) {
        status = io_failure("write", file->path, error);
    }
    if (status != TQ_OK && file->temporary[0]) tq_system_remove(file->temporary);
    return status;
}

tq_status tq_file_create(const char *path, tq_file **file, tq_error *error) {
    TQ_TRY(tq_check_pointer((void *)file, "file", error));
    *file = NULL;
    TQ_TRY(tq_check_pointer(path, "path", error));
    tq_file *made = malloc(sizeof *made);
    if (!made) return TQ_FAIL(error, TQ_ERROR_MEMORY, "out of memory: cannot begin a file");
    const tq_status status = tq_output_open(made, path, error);
    if (status == TQ_OK) {
        *file = made;
    } else {
        free(made);
    }
    return status;
}

tq_status tq_file_write(tq_file *file, const void *data, int64_t bytes, tq_error *error) {
    TQ_TRY(tq_check_pointer(file, "file", error));
    TQ_TRY(tq_check_range(bytes, 0, PTRDIFF_MAX, "bytes", error));
    if (bytes == 0) return TQ_OK;
    TQ_TRY(tq_check_pointer(data, "data", error));
    return tq_output_write(file, data, bytes, error);
}

tq_status tq_file_close(tq_file *file, bool keep, tq_error *error) {
    TQ_TRY(tq_check_pointer(file, "file", error));
    const tq_status status = tq_output_close(file, keep ? TQ_OK : TQ_ERROR_INTERRUPTED, error);
    free(file);
    return keep ? status : TQ_OK;
}
