/* Reading a file, and replacing one atomically. Paths are UTF-8. */
#ifndef TQ_FILES_FILE_H
#define TQ_FILES_FILE_H

#include "platform/files.h"
#include "turboquant.h"

typedef struct tq_input_file {
    FILE *stream;
    const char *path; /* which must outlive the file */
    int64_t bytes;
} tq_input_file;

tq_status tq_input_open(tq_input_file *file, const char *path, tq_error *error);
tq_status tq_input_read(const tq_input_file *file, int64_t offset, void *to, int64_t bytes,
                        tq_error *error);
void tq_input_close(const tq_input_file *file);

/* Written beside its target, which it replaces only once it is whole. */
typedef struct tq_file {
    FILE *stream;
    char path[TQ_PATH_CAPACITY];
    char target[TQ_PATH_CAPACITY];    /* `path`, with its links followed */
    char temporary[TQ_PATH_CAPACITY]; /* empty while the file has no name */
} tq_output_file;

tq_status tq_output_open(tq_output_file *file, const char *path, tq_error *error);
tq_status tq_output_write(const tq_output_file *file, const void *from, int64_t bytes,
                          tq_error *error);
/* Puts the file in place if `status` is TQ_OK, and removes it otherwise. */
tq_status tq_output_close(tq_output_file *file, tq_status status, tq_error *error);

#endif
