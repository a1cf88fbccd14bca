/* The source of a saved cache, read in order and never past its end. */
#ifndef TQ_CACHE_FILE_READER_H
#define TQ_CACHE_FILE_READER_H

#include "cache/cache.h"
#include "files/file.h"

#define TQ_MALFORMED(error, ...)                                                                   \
    TQ_FAIL(error, TQ_ERROR_FILE, "the saved cache is malformed: " __VA_ARGS__)

typedef struct tq_reader {
    tq_context *context;
    const tq_input_file *file; /* the source is this, `read` or `memory` */
    tq_read_function read;
    void *user;
    const char *memory;
    int64_t offset;
    int64_t end;
} tq_reader;

/* What some floats must be. With a limit of 0, the bytes are not floats. */
typedef struct tq_float_rule {
    const char *name;
    tq_format format;
    uint32_t limit;
    bool is_unsigned;
} tq_float_rule;

/* Call before allocating for bytes that the file only claims to have. */
tq_status tq_expect_bytes(const tq_reader *in, int64_t bytes, tq_error *error);
tq_status tq_read_to_host(tq_reader *in, void *to, int64_t bytes, tq_error *error);
tq_status tq_read_to_backend(tq_reader *in, void *to, int64_t bytes, tq_float_rule rule,
                             tq_error *error);
/* Verifies the checksum of all that is left, and then leaves the reader on that alone. */
tq_status tq_verify_body(tq_reader *in, tq_error *error);

/* load_runs.c: the tokens, into a cache whose positions are set. */
tq_status tq_read_runs(tq_reader *in, int version, tq_cache *cache, tq_error *error);

#endif
