/* The frame of tq_test. Each test runs once on every CPU back end that this machine has. */
#ifndef TQ_TESTS_TEST_H
#define TQ_TESTS_TEST_H

#include <string.h>

#include "support/numbers.h"
#include "support/tensor.h"

typedef struct test {
    const char *name;
    void (*run)(workspace *space); /* whose context has one thread */
    bool once; /* it does not depend on the kernels, so the best back end is enough */
} test;

#define TEST(function) {#function, function, false}
#define TEST_ONCE(function) {#function, function, true}

/* Each ends with an entry of zeros. */
extern const test argument_tests[], bounds_tests[], cache_tests[], callback_tests[],
    environment_tests[], ladder_tests[], offset_tests[], phase_tests[], profile_tests[],
    resealing_tests[], served_tests[], thread_tests[], value_tests[];

/* Names the case that a loop has reached, for the message of a failure. Main thread only. */
PRINTF_LIKE(1, 2) void note(const char *format, ...);
/* Any thread may fail a test, which carries on. */
PRINTF_LIKE(3, 4) void fail(const char *file, int line, const char *format, ...);

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define EXPECT_SAME(got, want, bytes) EXPECT(memcmp(got, want, (size_t)(bytes)) == 0)

/* The call gives `status` and a message with `words` in it, and the same status without a tq_error.
 */
#define EXPECT_ERROR(status, words, function, ...)                                                 \
    do {                                                                                           \
        tq_error refusal = {0};                                                                    \
        expect_error(__FILE__, __LINE__, function(__VA_ARGS__, &refusal), &refusal, status,        \
                     words);                                                                       \
        EXPECT(function(__VA_ARGS__, NULL) == (status));                                           \
    } while (0)

void expect_error(const char *file, int line, tq_status got, const tq_error *error, tq_status want,
                  const char *words);

/* Attention's last bits depend on how its work is split. */
bool nearly_equal(const float *got, const float *want, int64_t count);

/* Another context on the same back end. */
tq_context *context_like(const workspace *space, tq_context_options options);

#endif
