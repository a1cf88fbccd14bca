/* The CRC-32 of zlib and PNG, eight bytes at a time. Each use builds its own tables, which takes
 * microseconds and spares the library a global. */
#ifndef TQ_FILES_CRC32_H
#define TQ_FILES_CRC32_H

#include <stdint.h>

typedef struct tq_crc32 {
    uint32_t value; /* of the bytes so far; set it to 0 to start afresh */
    uint32_t tables[8][256];
} tq_crc32;

void tq_crc32_init(tq_crc32 *crc);
void tq_crc32_add(tq_crc32 *crc, const void *data, int64_t bytes);

#endif
