/* What happens as a sequence grows: old runs are freed, and cooled pages are sealed. */
#include "cache/seal.h"

static tq_status free_unreachable(tq_edit *edit, int64_t length, tq_error *error) {
    tq_cache_state *next = &edit->next;
    const int64_t start = tq_reach_start(edit->options, length);
    if (start <= next->first_held) return TQ_OK;
    TQ_TRY(tq_edit_own_list(edit, error));
    const int64_t freed = tq_list_index(edit->options, next, start);
    tq_list_keep(edit->setup, &next->list, freed, next->list.count - freed);
    next->first_held = start;
    if (start > next->window_start) tq_edit_move_window(edit, start);
    return TQ_OK;
}

tq_status tq_edit_seal_oldest(tq_edit *edit, bool only_allocates, tq_error *error) {
    tq_cache_state *next = &edit->next;
    TQ_TRY(tq_edit_own_list(edit, error));
    const int64_t index = tq_list_index(edit->options, next, next->window_start);
    tq_run *page = NULL;
    TQ_TRY(tq_run_describe(edit->setup, TQ_PAGE_TOKENS, &page, error));
    const tq_status status = (only_allocates ? tq_allocate_sealed_run : tq_seal_run)(
        edit, next->list.runs[index], page, error);
    if (status != TQ_OK) {
        tq_run_release(edit->setup, page);
        return status;
    }
    tq_list_replace(edit->setup, &next->list, index, page);
    tq_edit_move_window(edit, next->window_start + TQ_PAGE_TOKENS);
    return TQ_OK;
}

tq_status tq_edit_settle(tq_edit *edit, tq_error *error) {
    TQ_TRY(tq_edit_check_size(edit, error));
    const int64_t length = edit->next.length - edit->next.drafted;
    TQ_TRY(free_unreachable(edit, length, error));
    const int64_t cooled = tq_cooled_end(edit->options, length);
    while (edit->next.window_start < cooled) TQ_TRY(tq_edit_seal_oldest(edit, false, error));
    return TQ_OK;
}
