/* Makes one call on the first TOKENS of a fixed number of rows, so that two runs differ by the
 * instructions of the hot loops alone. */
#include <stdlib.h>
#include <string.h>

#include "support/arguments.h"
#include "support/tensor.h"

enum { DIM = 128, DISTINCT_ROWS = 4, MOST_TOKENS = 512, GROUP = 4, PREFILL_QUERIES = 8 };

static tensor repeated_rows(workspace *space, tq_format format) {
    const tensor few = tensor_random(space, format, (shape){1, DISTINCT_ROWS, DIM}, &(uint64_t){0});
    const tensor all = tensor_create(space, format, (shape){1, MOST_TOKENS, DIM});
    for (int64_t at = 0; at < all.rows.bytes; at += few.rows.bytes) {
        memcpy((char *)writable(all.rows).data + at, few.rows.data, (size_t)few.rows.bytes);
    }
    return all;
}

/* One page over and over. Its bytes are finite as scales, and any do as codes. */
static tq_tiled_segment repeated_pages(workspace *space, tq_format format, int64_t tokens) {
    static tq_page pages[MOST_TOKENS / TQ_PAGE_TOKENS];
    const int64_t bytes = tq_tiled_page_bytes(format, format, DIM, DIM);
    void *data = memset(backend_memory(space, bytes), 0x3c, (size_t)bytes);
    for (size_t i = 0; i < COUNT_OF(pages); i++) {
        pages[i] =
            (tq_page){.data = data, .key_format = (uint8_t)format, .value_format = (uint8_t)format};
    }
    return (tq_tiled_segment){.count = tokens, .pages = pages};
}

int main(int argc, char **argv) {
    const arguments line = {
        argv + 1, "usage: one_call BACKEND dot|[tiled-]decode|[tiled-]prefill FORMAT TOKENS\n"};
    if (argc != 5) usage_error(&line, "four arguments are needed");
    workspace space;
    tq_format format;
    MUST(workspace_open, &space, argv[1], 1);
    MUST(tq_format_from_name, argv[3], &format);
    const int64_t tokens = parse_number(&line, "TOKENS", argv[4], 1, MOST_TOKENS);
    const tensor rows = tensor_slice(repeated_rows(&space, format), 0, tokens);
    const shape size = {GROUP, strstr(argv[2], "prefill") ? PREFILL_QUERIES : 1, DIM};
    const tensor queries = tensor_random(&space, TQ_FORMAT_F32, size, &(uint64_t){1});

    if (strcmp(argv[2], "dot") == 0) {
        const tq_dot_args args =
            dot_args(queries, rows, tensor_create(&space, TQ_FORMAT_F32, (shape){1, 1, tokens}));
        MUST(tq_dot, space.context, &args, NULL);
    } else {
        const tq_segment segment = segment_of(rows, rows, 0);
        tq_attention_args args =
            attention_args(queries, &segment, 1, tensor_create(&space, TQ_FORMAT_F32, size));
        if (strstr(argv[2], "tiled")) {
            args.segment_count = 0;
            args.tiled = repeated_pages(&space, format, tokens);
        }
        MUST(tq_attend, space.context, &args, NULL);
    }
    workspace_close(&space);
    return EXIT_SUCCESS;
}
