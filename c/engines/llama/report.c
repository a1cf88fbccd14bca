#include "report.h"

#include <stdarg.h>
#include <stdio.h>

static void print_line(const char *kind, const char *format, va_list arguments) {
    char line[2048];
    (void)vsnprintf(line, sizeof line, format, arguments);
    (void)fprintf(stderr, "turboquant: %s%s\n", kind, line);
}

void announce(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("", format, arguments);
    va_end(arguments);
}

bool report(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("error: ", format, arguments);
    va_end(arguments);
    return false;
}
