/* The sequence that a model is measured on. */
#include <string.h>

#include "layer/options.h"

#define PASSAGES 8
#define PASSAGE_TOKENS 32

/* Some models park attention on their first full stop or line end. In a real prompt those end up in
 * a sealed page, so the text must not have them among its sink tokens, which reach leaves out. */
static const unsigned char text[] = {
#include "profile_text.inc"
    0};

const char *tq_profile_text(void) { return (const char *)text; }

tq_status tq_profile_repeat_passages(int32_t *tokens, int64_t count, tq_error *error) {
    /* No passage follows its neighbour, so each has to be found afresh. */
    static const int order[PASSAGES] = {3, 6, 0, 5, 2, 7, 1, 4};
    TQ_TRY(tq_check_pointer(tokens, "tokens", error));
    TQ_TRY(tq_check_range(count, TQ_MIN_MEASURING_TOKENS, TQ_MAX_TOKENS, "count", error));
    const int64_t length = tq_min(PASSAGE_TOKENS, count / 4 / PASSAGES);
    const int64_t body = count - PASSAGES * length;
    const int64_t stride = body / 2 / PASSAGES; /* over `length`: token 0 is never repeated */
    for (int passage = 0; passage < PASSAGES; passage++) {
        memcpy(tokens + body + passage * length, tokens + (order[passage] + 1) * stride - length,
               (size_t)length * sizeof *tokens);
    }
    return TQ_OK;
}
