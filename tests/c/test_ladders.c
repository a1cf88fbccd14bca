/* The guard's ladder. */
#include <stdio.h>

#include "format/guard.h"
#include "test.h"

static bool climbs(int format, const char *steps) {
    char names[80] = "";
    while (tq_is_quantized(format)) {
        format = tq_wider_format(format, TQ_F16);
        const size_t used = strlen(names);
        (void)snprintf(names + used, sizeof names - used, " %s", tq_format_name((tq_format)format));
    }
    return strcmp(names + 1, steps) == 0;
}

static void the_ladder_is_as_documented(workspace *space) {
    (void)space;
    EXPECT(climbs(TQ_TQ2, "tq3 tq4 tq5 tq6 tq8 float16"));
    EXPECT(climbs(TQ_TQ3_QJL, "tq4 tq5 tq6 tq8 float16"));
}

const test ladder_tests[] = {TEST_ONCE(the_ladder_is_as_documented), {0}};
