/* tq_test: what only C can test. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/arguments.h"
#include "test.h"

static const test *const suites[] = {
    argument_tests, value_tests,   bounds_tests,      offset_tests, phase_tests,
    callback_tests, thread_tests,  environment_tests, cache_tests,  served_tests,
    ladder_tests,   profile_tests, resealing_tests};

static atomic_int failures;
static char current_note[200];

void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(current_note, sizeof current_note, format, values);
    va_end(values);
}

void fail(const char *file, int line, const char *format, ...) {
    char message[800];
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
    printf("\n  %s:%d: FAILED: %s  %s\n", file, line, message, current_note);
    failures++;
}

void expect_error(const char *file, int line, tq_status got, const tq_error *error, tq_status want,
                  const char *words) {
    if (got == want && error->status == want && strstr(error->message, words)) return;
    fail(file, line, "wanted status %d and '%s', got %d and '%s'", want, words, got,
         error->message);
}

bool nearly_equal(const float *got, const float *want, int64_t count) {
    return rms_difference(got, want, count) <= 0.01 * rms(want, count);
}

tq_context *context_like(const workspace *space, tq_context_options options) {
    options.size = sizeof options;
    options.backend = tq_context_backend(space->context);
    tq_context *context = NULL;
    MUST(tq_context_create, &options, &context);
    return context;
}

static void run_test(const test *entry, workspace *spaces, int count) {
    printf("%s:", entry->name);
    for (int i = entry->once ? count - 1 : 0; i < count; i++) {
        printf(" %s", tq_context_backend(spaces[i].context));
        (void)fflush(stdout); /* so that a crash shows where, and a child inherits no output */
        current_note[0] = '\0';
        entry->run(&spaces[i]);
        workspace_clear(&spaces[i]);
    }
    printf("\n");
}

/* The CPU back ends come first, and the best of them is the default. */
static int open_backends(const char *chosen, workspace *spaces) {
    workspace last;
    MUST(workspace_open, &last, chosen, 1);
    int count = 0;
    for (int32_t i = 0;
         !chosen && strcmp(tq_backend_name(i), tq_context_backend(last.context)) != 0; i++) {
        if (workspace_open(&spaces[count], tq_backend_name(i), 1, NULL) == TQ_OK) count++;
    }
    spaces[count] = last;
    return count + 1;
}

int main(int argc, char **argv) {
    (void)argc;
    const char *backend = NULL;
    const char *only = "";
    const char *except = NULL;
    arguments line = {argv + 1,
                      "usage: tq_test [--backend CPU_BACKEND] [--only WORD] [--except WORD]\n"};
    while (more_arguments(&line)) {
        if (!take_text(&line, "--backend", &backend) && !take_text(&line, "--only", &only) &&
            !take_text(&line, "--except", &except)) {
            usage_error(&line, "unknown argument '%s'", *line.next);
        }
    }
    workspace spaces[16];
    const int count = open_backends(backend, spaces);
    int ran = 0;
    for (size_t suite = 0; suite < COUNT_OF(suites); suite++) {
        for (const test *entry = suites[suite]; entry->name; entry++) {
            if (!strstr(entry->name, only) || (except && strstr(entry->name, except))) continue;
            run_test(entry, spaces, count);
            ran++;
        }
    }
    for (int i = 0; i < count; i++) workspace_close(&spaces[i]);
    printf("%d tests, %d failures\n", ran, (int)failures);
    return ran && !failures ? EXIT_SUCCESS : EXIT_FAILURE;
}
