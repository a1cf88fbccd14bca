/* The fixed parts of a saved cache. docs/cache-file.md is the definition. */
#ifndef TQ_CACHE_FILE_HEADER_H
#define TQ_CACHE_FILE_HEADER_H

#include "layer/options.h"

#define TQ_FILE_VERSION 3
#define TQ_FILE_HEADER_BYTES 136 /* that of version 1 is shorter */
#define TQ_FILE_CHECKSUM_BYTES 4

typedef struct tq_file_header {
    int version;
    tq_cache_options options; /* without what it points to */
    int64_t observed;
    int64_t file_bytes;
    int64_t length;
    int64_t first_held;
    int64_t window_start;
    int64_t kept_rows;
    bool has_profile;
    float profile_limit;
} tq_file_header;

/* What an entry's page is. Only versions 1 and 2 have the first two, which are row pages. */
enum { TQ_PLAIN_ROWS, TQ_CONDITIONED_ROWS, TQ_PAGE_LAYOUT };
enum { TQ_OWN_BALANCE = 1, TQ_GUESSED = 2 };

/* What a sealed page says of each head. Like rows, these are stored as they lie in memory. */
typedef struct tq_file_entry {
    float logit_error;
    uint8_t key_format;
    uint8_t value_format;
    uint8_t layout;
    uint8_t flags;
} tq_file_entry;

TQ_STATIC_ASSERT(sizeof(tq_file_entry) == 8);
TQ_STATIC_ASSERT(sizeof(tq_head_profile) == 20);

void tq_write_file_header(const tq_file_header *header, uint8_t bytes[TQ_FILE_HEADER_BYTES]);
int tq_file_header_bytes(int64_t version);
/* `bytes` is the start of a file of `file_bytes`, padded with zeros. Refuses a file that is
 * foreign, too new or of the wrong length, and a changed header. Does not judge the options. */
tq_status tq_read_file_header(const uint8_t bytes[TQ_FILE_HEADER_BYTES], int64_t file_bytes,
                              tq_file_header *header, tq_error *error);

#endif
