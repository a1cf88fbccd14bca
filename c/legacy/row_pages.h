/* Row pages, which release 0.1 stored and no later one writes. They are only read, to migrate them.
 *
 *   | 128 value rows | 128 key rows | bfloat16 means | bfloat16 balance | zeros up to 16 bytes |
 *                                   `------------ only if the keys are conditioned ------------'
 */
#ifndef TQ_LEGACY_ROW_PAGES_H
#define TQ_LEGACY_ROW_PAGES_H

#include "turboquant.h"

/* Of the row page that tq_migrate_row_page turns into this page, whose formats are known ones. */
int64_t tq_row_page_bytes(const tq_page *page, int64_t key_dim, int64_t value_dim);

#endif
