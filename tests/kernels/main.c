#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/instruction_sets.h"
#include "kernels.h"
#include "platform/float_mode.h"
#include "platform/system.h"
#include "support/arguments.h"
#include "support/numbers.h"

static const char usage[] =
    "usage: tq_kernels [options]\n"
    "\n"
    "Checks each kernel of each instruction set of this CPU against the scalar one.\n"
    "\n"
    "  --backend NAME  one instruction set\n"
    "  --only WORD     the kernels with this in their name\n"
    "  --seed N        other inputs (0)\n"
    "  --bench         time them instead, with their data in the caches\n";

#define SAMPLES 15
#define SAMPLE_NANOSECONDS 200000

typedef struct harness {
    const char *names[TQ_CPU_BACKENDS];
    tq_kernels tables[TQ_CPU_BACKENDS]; /* the scalar one first */
    int count;
    const tq_rotation *rotation;
    int64_t seed;
    int cases;
    int failures;
} harness;

static _Alignas(TQ_CACHE_LINE) kernel_inputs inputs;
static _Alignas(TQ_CACHE_LINE) kernel_outputs wanted;
static _Alignas(TQ_CACHE_LINE) kernel_outputs found;

static void run_once(const kernel_check *check, const tq_kernels *kernels, kernel_outputs *out) {
    memset(out, 0, sizeof *out);
    if (check->prepare) check->prepare(kernels, &inputs, out);
    check->call(kernels, &inputs, out);
}

/* Row by row, so that one wrong row does not vanish among many. */
static bool agrees(const kernel_check *check) {
    for (size_t r = 0; r < COUNT_OF(found.values); r++) {
        const float *got = found.values[r];
        const float *want = wanted.values[r];
        if (memcmp((const void *)got, (const void *)want, sizeof *found.values) == 0) continue;
        if (!check->bound) return false;
        const double limit = check->bound(inputs.shape.format) * rms(want, TQ_BLOCK);
        if (!(rms_difference(got, want, TQ_BLOCK) <= limit)) return false;
    }
    return true;
}

static void check_shape(harness *run, const kernel_check *check, kernel_shape shape, bool extreme) {
    const uint64_t seed =
        (uint64_t)run->seed << 32 | (shape.format << 16 | shape.size << 8 | shape.rows);
    draw_inputs(&inputs, shape, run->rotation, seed, extreme);
    run_once(check, &run->tables[0], &wanted);
    for (int i = 1; i < run->count; i++, run->cases++) {
        run_once(check, &run->tables[i], &found);
        if (agrees(check)) continue;
        run->failures++;
        printf("FAILED on %s inputs, %s, %d rows of %d: tq_kernels --backend %s --only %s --seed "
               "%lld\n",
               extreme ? "extreme" : "random", tq_format_name((tq_format)shape.format), shape.rows,
               shape.size, run->names[i], check->name, (long long)run->seed);
    }
}

/* Kernels take rows in groups of up to four, six or eight, and change their method above eight. */
static void check_format(harness *run, const kernel_check *check, int format) {
    static const int row_counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, TQ_BATCH_ROWS};
    const int most = check->timed_rows[check->timed_rows[1] != 0];
    for (int size = TQ_HALF_BLOCK; size <= TQ_BLOCK; size *= 2) {
        for (size_t i = 0; i < COUNT_OF(row_counts) && row_counts[i] < most; i++) {
            check_shape(run, check, (kernel_shape){format, size, row_counts[i]}, false);
        }
        check_shape(run, check, (kernel_shape){format, size, most}, false);
        check_shape(run, check, (kernel_shape){format, size, check->timed_rows[0]}, true);
    }
}

/* The least of several samples, since noise only adds. */
static double nanoseconds_per_call(const kernel_check *check, const tq_kernels *kernels) {
    run_once(check, kernels, &found);
    double least = INFINITY;
    int64_t calls = 1;
    for (int sample = 0; sample < SAMPLES;) {
        const int64_t start = tq_nanoseconds();
        for (int64_t i = 0; i < calls; i++) check->call(kernels, &inputs, &found);
        const int64_t elapsed = tq_nanoseconds() - start;
        if (elapsed < SAMPLE_NANOSECONDS) {
            calls *= 2;
        } else {
            least = fmin(least, (double)elapsed / (double)calls);
            sample++;
        }
    }
    return least;
}

static void time_format(harness *run, const kernel_check *check, int format) {
    for (size_t i = 0; i < COUNT_OF(check->timed_rows) && check->timed_rows[i]; i++, run->cases++) {
        const kernel_shape shape = {format, TQ_BLOCK, check->timed_rows[i]};
        draw_inputs(&inputs, shape, run->rotation, (uint64_t)run->seed, false);
        printf("%-18s %-9s %2d rows", check->name, tq_format_name((tq_format)format), shape.rows);
        for (int set = 0; set < run->count; set++) {
            printf("  %s %9.1f ns", run->names[set],
                   nanoseconds_per_call(check, &run->tables[set]));
        }
        printf("\n");
    }
}

static void choose_tables(harness *run, const char *backend) {
    for (int i = 0; i < TQ_CPU_BACKENDS; i++) {
        const char *name = run->names[run->count] = tq_cpu_backend_name(i);
        if (i > 0 && backend && strcmp(backend, name) != 0) continue;
        if (tq_choose_kernels(name, &run->tables[run->count], NULL) == TQ_OK) run->count++;
    }
    if (backend && run->count == 1) die("this CPU has no vector back end named '%s'", backend);
}

int main(int argc, char **argv) {
    (void)argc;
    static harness run;
    const char *backend = NULL;
    const char *only = "";
    bool bench = false;
    arguments line = {argv + 1, usage};
    while (more_arguments(&line)) {
        if (!take_text(&line, "--backend", &backend) && !take_text(&line, "--only", &only) &&
            !take_number(&line, "--seed", 0, INT32_MAX, &run.seed) &&
            !take_flag(&line, "--bench", &bench)) {
            usage_error(&line, "unknown argument '%s'", *line.next);
        }
    }
    choose_tables(&run, backend);
    workspace space;
    tq_rotation *rotation = NULL;
    MUST(workspace_open, &space, "scalar", 1);
    MUST(tq_rotation_create, space.context, TQ_ROTATION_HADAMARD, (uint64_t)run.seed, &rotation);
    run.rotation = rotation;

    const tq_float_mode mode = tq_enter_float_mode();
    const kernel_check *const lists[] = {codec_checks, attention_checks};
    int kernels = 0;
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (const kernel_check *check = lists[list]; check->name; check++) {
            if (!strstr(check->name, only)) continue;
            kernels++;
            for (int format = 0; format < TQ_FORMATS; format++) {
                if (check->formats >> format & 1)
                    (bench ? time_format : check_format)(&run, check, format);
            }
        }
    }
    tq_leave_float_mode(mode);
    tq_rotation_destroy(rotation);
    workspace_close(&space);
    printf("%d kernels, %d cases, %d failures\n", kernels, run.cases, run.failures);
    return kernels && !run.failures ? EXIT_SUCCESS : EXIT_FAILURE;
}
