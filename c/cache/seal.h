/* Compressing the first page of an edit's window. If that was cut from a sealed page, the rows that
 * were kept gain no error. */
#ifndef TQ_CACHE_SEAL_H
#define TQ_CACHE_SEAL_H

#include "cache/edit.h"

/* Fills in `page`, which has only been described, from the rows of `exact`. */
tq_status tq_seal_run(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error);
/* The first half of that, for a page that was not cut: its formats and its memory. */
tq_status tq_allocate_sealed_run(tq_edit *edit, const tq_run *exact, tq_run *page, tq_error *error);

#endif
