/* Replacing a file atomically. */
#ifndef TURBOQUANT_FILE_H
#define TURBOQUANT_FILE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A file of your own layout, such as all the layers of a model, written as tq_cache_save_file
 * writes. Nothing is at `path` until tq_file_close, which frees the tq_file whatever it returns.
 * With `keep`, it replaces the old file, unless a write has failed; without, it leaves no trace. */
typedef struct tq_file tq_file;
TQ_API tq_status tq_file_create(const char *path, tq_file **file, tq_error *error);
TQ_API tq_status tq_file_write(tq_file *file, const void *data, int64_t bytes, tq_error *error);
TQ_API tq_status tq_file_close(tq_file *file, bool keep, tq_error *error);

#ifdef __cplusplus
}
#endif

#endif
