#include "files/crc32.h"

#define POLYNOMIAL 0xedb88320u /* lowest power in the highest bit */

void tq_crc32_init(tq_crc32 *crc) {
    crc->value = 0;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 8; bit++) remainder = remainder >> 1 ^ (remainder & 1) * POLYNOMIAL;
        crc->tables[0][byte] = remainder;
    }
    /* Table n is for a byte that n more follow. */
    for (int n = 1; n < 8; n++) {
        for (int byte = 0; byte < 256; byte++) {
            const uint32_t shorter = crc->tables[n - 1][byte];
            crc->tables[n][byte] = shorter >> 8 ^ crc->tables[0][shorter & 0xff];
        }
    }
}

void tq_crc32_add(tq_crc32 *crc, const void *data, int64_t bytes) {
    const uint8_t *at = data;
    uint32_t remainder = ~crc->value;
    for (; bytes >= 8; bytes -= 8, at += 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++) {
            next ^= crc->tables[7 - i][at[i] ^ (remainder >> 8 * i & 0xff)];
            next ^= crc->tables[3 - i][at[4 + i]];
        }
        remainder = next;
    }
    for (; bytes > 0; bytes--, at++) {
        remainder = remainder >> 8 ^ crc->tables[0][(remainder ^ *at) & 0xff];
    }
    crc->value = ~remainder;
}
