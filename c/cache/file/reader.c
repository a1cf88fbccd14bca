#include "cache/file/reader.h"

#include <string.h>

#include "cache/file/header.h"
#include "files/crc32.h"
#include "layer/values.h"

#define CHUNK_BYTES (1 << 15)

tq_status tq_expect_bytes(const tq_reader *in, int64_t bytes, tq_error *error) {
    if (bytes <= in->end - in->offset) return TQ_OK;
    return TQ_MALFORMED(error, "it describes more than it holds");
}

tq_status tq_read_to_host(tq_reader *in, void *to, int64_t bytes, tq_error *error) {
    TQ_TRY(tq_expect_bytes(in, bytes, error));
    const int64_t offset = in->offset;
    in->offset += bytes;
    if (in->file) return tq_input_read(in->file, offset, to, bytes, error);
    if (bytes == 0) return TQ_OK;
    if (!in->read) {
        memcpy(to, in->memory + offset, (size_t)bytes);
    } else if (!in->read(in->user, offset, to, bytes)) {
        return TQ_FAIL(error, TQ_ERROR_IO, "the saved cache could not be read");
    }
    return TQ_OK;
}

static bool obeys(const void *data, int64_t bytes, tq_float_rule rule) {
    if (rule.limit == 0) return true;
    const int64_t count = bytes / tq_row_bytes(rule.format, 1);
    for (int64_t i = 0; rule.is_unsigned && i < count; i++) {
        if (tq_float_at(data, rule.format, i) < 0) return false;
    }
    return tq_find_bad_value(data, rule.format, count, rule.limit) < 0;
}

tq_status tq_read_to_backend(tq_reader *in, void *to, int64_t bytes, tq_float_rule rule,
                             tq_error *error) {
    char chunk[CHUNK_BYTES];
    for (int64_t done = 0; done < bytes; done += CHUNK_BYTES) {
        const int64_t part = tq_min(bytes - done, CHUNK_BYTES);
        TQ_TRY(tq_read_to_host(in, chunk, part, error));
        if (!obeys(chunk, part, rule)) return TQ_MALFORMED(error, "%s is out of range", rule.name);
        TQ_TRY(tq_memory_copy(in->context, (char *)to + done, chunk, part, TQ_COPY_TO_BACKEND, NULL,
                              error));
    }
    return TQ_OK;
}

tq_status tq_verify_body(tq_reader *in, tq_error *error) {
    TQ_TRY(tq_expect_bytes(in, TQ_FILE_CHECKSUM_BYTES, error));
    const int64_t start = in->offset;
    const int64_t end = in->end - TQ_FILE_CHECKSUM_BYTES;
    tq_crc32 crc;
    tq_crc32_init(&crc);
    char chunk[CHUNK_BYTES];
    while (in->offset < end) {
        const int64_t part = tq_min(end - in->offset, CHUNK_BYTES);
        TQ_TRY(tq_read_to_host(in, chunk, part, error));
        tq_crc32_add(&crc, chunk, part);
    }
    uint32_t stored = 0;
    TQ_TRY(tq_read_to_host(in, &stored, sizeof stored, error));
    in->offset = start;
    in->end = end;
    if (stored == crc.value) return TQ_OK;
    return TQ_FAIL(error, TQ_ERROR_FILE,
                   "the saved cache has changed: its checksum does not match");
}
