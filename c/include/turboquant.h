/* turboquant.h: KV caches at 3 or 4 bits a value, and attention straight on the compressed blocks.
 *
 * Four layers, each usable alone:
 *
 *   codec      tq_quantize, tq_dequantize, tq_dot         rows of floats to blocks and back
 *   attention  tq_attend, tq_merge, tq_seal_tiled         on memory that the caller owns
 *   cache      tq_cache_*                                 one layer of one sequence
 *   paged      tq_paged_*                                 a batch, in an engine's pools of blocks
 *
 * Conventions
 *
 * - A call that can fail returns a tq_status, and explains itself in `error` unless that is NULL.
 *   Nothing aborts or prints. After a failure, output buffers hold unspecified values.
 * - A struct that starts with `size` may grow. Zero it, then set `size` to its sizeof:
 *   `tq_dot_args args = {.size = sizeof args};`. A zero field takes its default.
 * - Sizes and strides count bytes. Outputs must not overlap inputs.
 * - "Back-end memory" is ordinary memory for a CPU context and device memory for a GPU context.
 *   Argument structs always live in ordinary memory, and are not kept after the call.
 * - Any number of threads may share a context or a rotation.
 * - Results do not depend on the caller's rounding mode or flush-to-zero flags.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef TURBOQUANT_H
#define TURBOQUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(TQ_BUILDING_SHARED)
#define TQ_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define TQ_API __attribute__((visibility("default")))
#else
#define TQ_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions and limits ------------------------------------------------------------------- */

#define TQ_VERSION_MAJOR 0
#define TQ_VERSION_MINOR 1
#define TQ_VERSION_PATCH 0
#define TQ_ABI_VERSION 1
#define TQ_FORMAT_VERSION 2

#define TQ_MAX_DIM 65536         /* values in a row of the codec */
#define TQ_MAX_HEAD_DIM 4096     /* values in a key or a value, for attention and the cache */
#define TQ_MAX_HEADS 65536       /* query heads */
#define TQ_MAX_TOKENS 2147483647 /* positions in a sequence */
#define TQ_MAX_SINK_TOKENS 4096
#define TQ_MAX_PAGED_WINDOW 4096 /* hot_window, in an engine's paged memory */
#define TQ_MAX_THREADS 1024
#define TQ_MAX_LAYERS 65536 /* in a profile */
#define TQ_PAGE_TOKENS 128

/* The versions of the library that is loaded, which may be newer than this header. */
TQ_API const char *tq_version(void);
TQ_API int32_t tq_abi_version(void);
TQ_API int32_t tq_format_version(void);

/* ---- Errors -------------------------------------------------------------------------------- */

typedef enum tq_status {
    TQ_OK = 0,
    TQ_ERROR_ARGUMENT = 1,    /* a wrong shape, a short buffer, a null pointer, an unknown name */
    TQ_ERROR_VALUE = 2,       /* NaN, infinity or a value out of range, in a row that was read */
    TQ_ERROR_MEMORY = 3,      /* an allocation failed */
    TQ_ERROR_UNAVAILABLE = 4, /* the back end does not run on this machine */
    TQ_ERROR_UNSUPPORTED = 5, /* a valid request that this back end or release cannot serve */
    TQ_ERROR_DEVICE = 6,      /* the GPU runtime reported a failure */
    TQ_ERROR_IO = 7,          /* a file could not be read or written */
    TQ_ERROR_FILE = 8,        /* a saved cache or profile is cut, changed, foreign or too new */
    TQ_ERROR_STATE = 9,       /* the cache cannot do this in its present state */
    TQ_ERROR_INTERRUPTED = 10 /* the caller's `should_stop` said so */
} tq_status;

/* Written only by a call that fails. */
typedef struct tq_error {
    tq_status status;
    int32_t system_error; /* errno for TQ_ERROR_IO, otherwise 0 */
    char message[504];    /* one line that names the argument or the row */
} tq_error;

/* ---- Formats ------------------------------------------------------------------------------- */

/* How a row is stored. docs/format.md defines the blocks. Numbers are only ever appended. */
typedef enum tq_format {
    TQ_FORMAT_F32 = 0,
    TQ_FORMAT_F16 = 1,
    TQ_FORMAT_BF16 = 2,
    TQ_FORMAT_TQ2 = 3,     /* 36 bytes for 128 values */
    TQ_FORMAT_TQ3 = 4,     /* 52 */
    TQ_FORMAT_TQ4 = 5,     /* 68 */
    TQ_FORMAT_TQ8 = 6,     /* 132 */
    TQ_FORMAT_TQ3_QJL = 7, /* 68 */
    TQ_FORMAT_TQ5 = 8,     /* 84 */
    TQ_FORMAT_TQ6 = 9      /* 100 */
} tq_format;

/* Formats are numbered from 0 to tq_format_count() - 1. The queries below give NULL, false or 0
 * for any other number. */
TQ_API int32_t tq_format_count(void);
/* "float32", "float16", "bfloat16", or a block format's in lower case, such as "tq3_qjl". */
TQ_API const char *tq_format_name(tq_format format);
TQ_API tq_status tq_format_from_name(const char *name, tq_format *format, tq_error *error);
TQ_API bool tq_format_is_quantized(tq_format format);
/* The bits of code that a value takes, not counting scales. */
TQ_API int32_t tq_format_bits(tq_format format);
/* The expected squared error of a unit vector of 128 values; 0 for the float formats. */
TQ_API float tq_format_squared_error(tq_format format);
/* The bytes of one row; 0 unless `dim` is from 1 to TQ_MAX_DIM. */
TQ_API int64_t tq_row_bytes(tq_format format, int64_t dim);

/* What the encoder stores as a block's scale. Only tq2, tq3 and tq4 heed it. */
typedef enum tq_scale {
    TQ_SCALE_NORM = 0,    /* |x| */
    TQ_SCALE_UNBIASED = 1 /* slightly more, so that dot products do not shrink */
} tq_scale;

/* Rows in back-end memory: row r of head h starts at data + h * head_stride + r * row_stride, and
 * is contiguous. With both strides 0, the layout is [head][token][dim]. For [token][head][dim], set
 * row_stride to the bytes of a token and head_stride to those of a row: no call can tell that they
 * were left out. Strides may be negative. A CPU needs no alignment; a GPU needs that of a float
 * format's element, and 4 bytes for blocks. */
typedef struct tq_rows {
    const void *data;
    int64_t bytes; /* the buffer's size, from its lowest row on; a shorter one is refused */
    tq_format format;
    int64_t row_stride;  /* 0: rows follow each other */
    int64_t head_stride; /* 0: heads follow each other. Ignored by calls without heads. */
} tq_rows;

/* The same, for rows that a call writes. */
typedef struct tq_mutable_rows {
    void *data;
    int64_t bytes;
    tq_format format;
    int64_t row_stride;
    int64_t head_stride;
} tq_mutable_rows;

/* ---- Contexts ------------------------------------------------------------------------------ */

/* A back end, with the memory and threads that it may use. */
typedef struct tq_context tq_context;

/* `allocate` returns memory aligned to 64 bytes, or NULL. Any thread may call either function. */
typedef struct tq_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory, size_t bytes);
    void *user;
} tq_allocator;

/* `run` calls task(argument, i) once for each i below `count`, in any order and on any threads,
 * and returns when all have. Tasks never wait for each other. */
typedef struct tq_parallel_for {
    void (*run)(void *user, void (*task)(void *argument, int32_t index), void *argument,
                int32_t count);
    void *user;
} tq_parallel_for;

typedef struct tq_context_options {
    uint32_t size;
    const char *backend;          /* NULL: the best CPU back end */
    int32_t device;               /* which GPU */
    int32_t threads;              /* 0: as many as there are processors for this process */
    tq_allocator allocator;       /* for ordinary memory; by default the C library's */
    tq_parallel_for parallel_for; /* by default a pool that starts on first use and survives fork */
} tq_context_options;

/* The back ends that this release knows, whether they run here or not: CPU back ends from the
 * plainest to the best, then GPUs. NULL past the last. */
TQ_API const char *tq_backend_name(int32_t index);

/* `options` may be NULL. A GPU back end is a module, libturboquant-NAME, found in the folder that
 * the variable TURBOQUANT_MODULE_PATH names, or beside the library. It has to reproduce the CPU's
 * answers on a short test before it serves. TQ_ERROR_UNAVAILABLE says why one cannot. */
TQ_API tq_status tq_context_create(const tq_context_options *options, tq_context **context,
                                   tq_error *error);
/* Destroy the context's caches first. Every destroy function accepts NULL. */
TQ_API void tq_context_destroy(tq_context *context);
TQ_API const char *tq_context_backend(const tq_context *context);
/* The name of the GPU, or "CPU". */
TQ_API const char *tq_context_device_name(const tq_context *context);
TQ_API int32_t tq_context_threads(const tq_context *context);
/* Whether back-end memory is device memory. */
TQ_API bool tq_context_is_gpu(const tq_context *context);

/* Back-end memory, for callers that have no GPU runtime of their own. Freed memory is not reused
 * before the work that may still use it is done. */
TQ_API tq_status tq_memory_allocate(tq_context *context, int64_t bytes, void **memory,
                                    tq_error *error);
TQ_API void tq_memory_free(tq_context *context, void *memory, int64_t bytes);
/* Metal alone: makes an engine's id<MTLBuffer> back-end memory, with no copy, and keeps it alive
 * until tq_memory_free. `memory` receives its GPU address. */
TQ_API tq_status tq_memory_import(tq_context *context, void *buffer, void **memory,
                                  tq_error *error);

typedef enum tq_copy_kind {
    TQ_COPY_TO_BACKEND = 0,
    TQ_COPY_FROM_BACKEND = 1,
    TQ_COPY_WITHIN_BACKEND = 2
} tq_copy_kind;

/* Copies in the order of `stream`. Any ordinary memory involved is finished with on return. */
TQ_API tq_status tq_memory_copy(tq_context *context, void *to, const void *from, int64_t bytes,
                                tq_copy_kind kind, void *stream, tq_error *error);
TQ_API tq_status tq_synchronize(tq_context *context, void *stream, tq_error *error);

/* ---- Where and how a call runs ------------------------------------------------------------- */

typedef enum tq_phase {
    TQ_PHASE_ALL = 0, /* the whole call, on the context's threads */
    TQ_PHASE_PARTIAL = 1,
    TQ_PHASE_REDUCE = 2
} tq_phase;

/* Optional for every call that takes it. With NULL, a call finds its own scratch, returns when its
 * results are ready, and reports bad values through its status. */
typedef struct tq_launch {
    uint32_t size;

    /* Attention's working memory, in back-end memory: see tq_attention_scratch_bytes. Given this,
     * a stateless call allocates nothing. Calls that run at once cannot share it. */
    void *scratch;
    int64_t scratch_bytes;

    /* GPU: a cudaStream_t, hipStream_t or id<MTLCommandQueue>; NULL is the default stream. Calls
     * that only enqueue also take an id<MTLCommandBuffer>, which the caller then commits. */
    void *stream;
    /* GPU: a zeroed word of device memory. Given this, a call only enqueues its work, so it can be
     * captured in a graph. A kernel that meets a bad value sets the word if it is still zero:
     * read it when convenient, and pass it to tq_fault_status. */
    uint64_t *fault;

    /* CPU, stateless calls, for engines whose threads are already running: each of `thread_count`
     * threads makes the same call with TQ_PHASE_PARTIAL, all meet at the engine's barrier, and
     * each repeats it with TQ_PHASE_REDUCE. They share one scratch, which attention then requires.
     * Only the thread that meets a bad value reports it.
     * With TQ_PHASE_ALL, a `thread_count` other than 0 is the most threads that the call uses. */
    tq_phase phase;
    int32_t thread_index;
    int32_t thread_count;
} tq_launch;

/* TQ_OK for a word of zero, otherwise TQ_ERROR_VALUE and the row. */
TQ_API tq_status tq_fault_status(uint64_t fault, tq_error *error);

/* ---- Rotations ----------------------------------------------------------------------------- */

/* Blocks decode only under the rotation that encoded them, and do not record it. Wherever a call
 * takes a rotation, NULL is TQ_ROTATION_HADAMARD with TQ_DEFAULT_SEED. */
typedef struct tq_rotation tq_rotation;

typedef enum tq_rotation_kind {
    TQ_ROTATION_HADAMARD = 0,
    TQ_ROTATION_DENSE = 1 /* that of the original ports: slow, and for the CPU alone */
} tq_rotation_kind;

#define TQ_DEFAULT_SEED 42

/* The rotation takes its memory from `context`'s allocator, and works with every context. */
TQ_API tq_status tq_rotation_create(tq_context *context, tq_rotation_kind kind, uint64_t seed,
                                    tq_rotation **rotation, tq_error *error);
TQ_API void tq_rotation_destroy(tq_rotation *rotation);

/* ---- Codec --------------------------------------------------------------------------------- */

/* These three calls give the same bits on every back end and with any number of threads. */

typedef struct tq_codec_args {
    uint32_t size;
    int64_t count; /* rows */
    int64_t dim;
    tq_rows input;
    tq_mutable_rows output;
    const tq_rotation *rotation;
    tq_scale scale; /* read by tq_quantize alone */
} tq_codec_args;

/* Float rows to blocks. Refuses NaN, infinity, and a row whose scale would overflow float32. */
TQ_API tq_status tq_quantize(tq_context *context, const tq_codec_args *args,
                             const tq_launch *launch, tq_error *error);
/* Blocks to float rows. Refuses a scale that is not finite. A value beyond the range of the output
 * format becomes the largest that it holds. */
TQ_API tq_status tq_dequantize(tq_context *context, const tq_codec_args *args,
                               const tq_launch *launch, tq_error *error);

typedef struct tq_dot_args {
    uint32_t size;
    int64_t query_count;
    int64_t key_count;
    int64_t dim;
    tq_rows queries;        /* a float format */
    tq_rows keys;           /* blocks */
    tq_mutable_rows scores; /* query_count rows of key_count float32 values */
    const tq_rotation *rotation;
} tq_dot_args;

/* Every query's dot product with every key, without decoding the keys. To rank by it, quantize with
 * TQ_SCALE_UNBIASED. It meets the accuracy bound of tq_attend. */
TQ_API tq_status tq_dot(tq_context *context, const tq_dot_args *args, const tq_launch *launch,
                        tq_error *error);

/* ---- Attention ----------------------------------------------------------------------------- */

/* A tiled page: TQ_PAGE_TOKENS tokens of one KV head, in the order in which attention multiplies
 * them. It is the fastest way to hold tokens, and tq_seal_tiled makes one. Keys and values each
 * take any format but tq3_qjl. In a float format they are plain rows, the values' first, so a page
 * that is still being filled is a tiled page too. */
typedef struct tq_tiled_page {
    void *data; /* tq_tiled_page_bytes of back-end memory, aligned to 16 */
    /* key_dim bfloat16 factors in back-end memory, or NULL for ones. Sealing divides compressed
     * keys by them, and attention multiplies the query. Give a head's pages the same pointer, and
     * its queries are prepared only once. */
    const uint16_t *balance;
    uint8_t key_format;   /* a tq_format */
    uint8_t value_format; /* a tq_format */
    uint8_t reserved[6];  /* zeros */
} tq_tiled_page;

/* `count` consecutive tokens in tiled pages. */
typedef struct tq_tiled_segment {
    int64_t position; /* of the first token */
    int64_t count;
    /* A table in back-end memory: page p of head h is pages[p * kv_heads + h]. The last page may
     * be partly filled, and the tokens of a page whose `data` is NULL are hidden. Pointers are
     * trusted; a format that no tiled page has is TQ_ERROR_VALUE. */
    const tq_tiled_page *pages;
} tq_tiled_segment;

/* A row page: the same tokens as rows of blocks. `data` is aligned to 16 bytes, and holds all value
 * rows, then all the key rows, then, if `conditioned`, key_dim bfloat16 means and key_dim bfloat16
 * balances: a key is mean + balance * its stored row. */
typedef struct tq_page {
    const void *data;
    float logit_error;    /* what sealing predicted; attention ignores it */
    uint8_t key_format;   /* a tq_format */
    uint8_t value_format; /* a tq_format */
    uint8_t conditioned;
    uint8_t reserved; /* zero */
} tq_page;

/* `count` consecutive tokens, held either in `keys` and `values` or in `pages`. */
typedef struct tq_segment {
    int64_t position; /* of the first token */
    int64_t count;
    tq_rows keys; /* kv_heads heads of `count` rows, in any format */
    tq_rows values;
    /* A table in back-end memory: page p of head h is pages[p * kv_heads + h]. The last page may
     * be partly filled. An entry with an unknown format is TQ_ERROR_VALUE, if a query sees one of
     * its tokens. Its `data` is trusted. */
    const tq_page *pages;
} tq_segment;

typedef enum tq_mask_type {
    TQ_MASK_NONE = 0,
    TQ_MASK_BOOL = 1, /* a byte an entry; any but zero means attend */
    TQ_MASK_F32 = 2,  /* the float types are added to the logit; -infinity hides the key */
    TQ_MASK_F16 = 3,
    TQ_MASK_BF16 = 4
} tq_mask_type;

/* A row for each query head and query, with an entry for each key position from 0 on. */
typedef struct tq_mask {
    const void *data;
    int64_t bytes;
    tq_mask_type type;
    int64_t row_stride;  /* 0: all queries share a row */
    int64_t head_stride; /* 0: all heads share their rows */
} tq_mask;

/* The logit of the query at position i and the key at position j is made in this order:
 *
 *   x = scale * <q, k>
 *   x = softcap * tanh(x / softcap)
 *   x = x - alibi_slopes[head] * |i - j| + mask_scales[head] * mask[head][query][j]
 *
 * The key is hidden if `causal` and j > i, if i - j >= sliding_window, or by the mask. A row that
 * no query sees never affects the result, even if it holds NaN. It may still be loaded, as on a GPU
 * or in a tiled page, so it must be readable memory. A query that sees nothing gives zeros and an
 * lse of -infinity. */
typedef struct tq_attention_args {
    uint32_t size;
    int64_t query_heads; /* a multiple of kv_heads; head h reads KV head h / (their ratio) */
    int64_t kv_heads;
    int64_t query_count; /* for each head */
    int64_t key_dim;
    int64_t value_dim; /* 0: key_dim */

    tq_rows queries;        /* a float format */
    int64_t query_position; /* of the first query; may be negative */
    const tq_segment *segments;
    int64_t segment_count;
    const tq_rotation *key_rotation;
    const tq_rotation *value_rotation;

    /* A float format, with query_heads heads of query_count rows. Saturates, as in tq_dequantize.
     */
    tq_mutable_rows output;
    float *lse; /* optional, [query_heads][query_count]: ln(sum of e^logit), the sink's included */

    float scale; /* 0: 1 / sqrt(key_dim) */
    float softcap;
    bool causal;
    int64_t sliding_window;
    tq_mask mask;
    /* Optional, one for each query head, in back-end memory. A sink logit joins the softmax and
     * has no value; when splitting a context over calls, give it to one of them. */
    const float *alibi_slopes;
    const float *mask_scales;
    const float *sink_logits;

    /* Optional, in back-end memory, so that one captured graph serves a growing sequence: keys from
     * position *length on are hidden, and query_position is taken to be *length - query_count. */
    const int32_t *length;

    tq_tiled_segment tiled; /* attended to together with `segments` */
} tq_attention_args;

/* The scratch that tq_attend needs. It depends on the heads, the dimensions, query_count and the
 * number of threads, never on the segments. */
TQ_API tq_status tq_attention_scratch_bytes(tq_context *context, const tq_attention_args *args,
                                            const tq_launch *launch, int64_t *bytes,
                                            tq_error *error);

/* softmax(logits) V over all the segments. Against exact arithmetic on the decoded rows, it errs by
 * less than an eighth of what the formats themselves cause, as a root mean square over 64 or more
 * output rows. That bound has conditions:
 *
 * - It is never below a relative error of 1e-5 * max(1, the largest |logit|), or of 1e-3 on a GPU.
 * - Magnitudes are from 1e-30 to 1e30, and queries are not copies of keys.
 * - The keys' format moves a logit by less than about 5. A default cache allows 0.4.
 * - Over many equally weighted values that share what their page's mean lacks, it is 1% of the
 *   output. */
TQ_API tq_status tq_attend(tq_context *context, const tq_attention_args *args,
                           const tq_launch *launch, tq_error *error);

/* What tq_attend gave for the same queries over one part of the keys. */
typedef struct tq_merge_part {
    tq_rows output;   /* a float format */
    const float *lse; /* [count] */
} tq_merge_part;

typedef struct tq_merge_args {
    uint32_t size;
    int64_t count; /* rows */
    int64_t dim;
    const tq_merge_part *parts;
    int64_t part_count;
    tq_mutable_rows output; /* a float format */
    float *lse;             /* optional, [count] */
} tq_merge_args;

/* Attention over all the parts' keys. A row whose lse is -infinity is not read. */
TQ_API tq_status tq_merge(tq_context *context, const tq_merge_args *args, const tq_launch *launch,
                          tq_error *error);

/* ---- Tiled pages --------------------------------------------------------------------------- */

/* For engines that own their memory; docs/cache.md explains the method. These calls give the same
 * bits on every back end. Each works on one page of every KV head. `pages` is in ordinary memory
 * and has an entry for each head, which the caller fills in: a profile knows the right formats and
 * balance. If `keys` or `values` has no `data`, that side of the pages is left alone. */

/* A multiple of 128, or 0 for a bad format or dimension. A value_dim of 0 means key_dim. */
TQ_API int64_t tq_tiled_page_bytes(tq_format key_format, tq_format value_format, int64_t key_dim,
                                   int64_t value_dim);

typedef struct tq_seal_tiled_args {
    uint32_t size;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim; /* 0: key_dim */
    const tq_tiled_page *pages;
    const tq_rotation *rotation;
    int64_t first; /* the row of the pages at which the given rows start */
    int64_t count; /* 0: all the rows from `first` on */
    tq_rows keys;  /* a float format; kv_heads heads of `count` rows */
    tq_rows values;
} tq_seal_tiled_args;

/* Compresses all TQ_PAGE_TOKENS rows, each channel about its mean. Refuses NaN, infinity, a
 * magnitude of 2^120 or more, and one that a float format cannot hold. */
TQ_API tq_status tq_seal_tiled(tq_context *context, const tq_seal_tiled_args *args,
                               const tq_launch *launch, tq_error *error);
/* Compresses some rows into sealed pages, in place and about the stored means. The other rows keep
 * their codes, and so gain no error. */
TQ_API tq_status tq_replace_tiled_rows(tq_context *context, const tq_seal_tiled_args *args,
                                       const tq_launch *launch, tq_error *error);

typedef struct tq_decode_tiled_args {
    uint32_t size;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim; /* 0: key_dim */
    const tq_tiled_page *pages;
    const tq_rotation *rotation;
    int64_t first;
    int64_t count;        /* 0: all the rows from `first` on */
    tq_mutable_rows keys; /* a float format; kv_heads heads of `count` rows */
    tq_mutable_rows values;
} tq_decode_tiled_args;

/* Rows back to floats. Saturates as tq_dequantize does, and refuses a row that is not finite. */
TQ_API tq_status tq_decode_tiled(tq_context *context, const tq_decode_tiled_args *args,
                                 const tq_launch *launch, tq_error *error);

/* ---- Profiles ------------------------------------------------------------------------------ */

typedef enum tq_rope_pairing {
    TQ_ROPE_NONE = 0,
    TQ_ROPE_HALF = 1,       /* channel i turns with channel i + dim / 2 */
    TQ_ROPE_INTERLEAVED = 2 /* channel 2i turns with channel 2i + 1 */
} tq_rope_pairing;

/* Which channels of keys and queries a rotary position embedding has turned. It moves energy
 * between the two channels of a pair as positions grow, so they have to be treated alike. */
typedef struct tq_rope {
    tq_rope_pairing pairing;
    int32_t start; /* the first such channel */
    int32_t dim;   /* how many there are: even; 0 for all from `start` on */
} tq_rope;

/* How one KV head is stored. */
typedef struct tq_head_profile {
    /* tq2, tq3, tq4, tq5, tq6 or tq8. A float format means exact: the type of the hot window. */
    tq_format key_format;
    tq_format value_format;
    float query_gain; /* the error of a logit, for an error of length 1 in a balanced key */
    float spread;     /* the error of a logit, over the root of the key format's squared error */
    float reach;      /* the sum of the squared attention weights beyond the hot window */
} tq_head_profile;

/* How one layer is stored, in ordinary memory. For some of its heads, advance the two pointers. */
typedef struct tq_layer_profile {
    uint32_t size;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim;
    const tq_head_profile *heads;
    const uint16_t *balances; /* [kv_heads][key_dim] bfloat16, from 1 to 65536 */
    float max_logit_error;    /* the limit that the widths were chosen under */
} tq_layer_profile;

/* How a whole model is stored; docs/profiles.md has the method and the file. To make one, run the
 * model once, uncompressed, and give each attention layer to tq_profile_measure.
 *
 * Any number of threads may read a profile while none changes it. A call that fails leaves it as it
 * was. It takes its memory from its context's allocator, and may outlive that context. */
typedef struct tq_profile tq_profile;

#define TQ_MEASURING_TOKENS 2048 /* or the model's context, if that is shorter */
#define TQ_MIN_MEASURING_TOKENS 256
#define TQ_MAX_MODEL_NAME 4096 /* bytes */
#define TQ_DEFAULT_TOLERANCE 1e-3

/* What to run the model on: UTF-8, of more than TQ_MEASURING_TOKENS tokens. Take its first tokens,
 * after any that the model expects at the start, and give them to tq_profile_repeat_passages. */
TQ_API const char *tq_profile_text(void);
/* Overwrites the last tokens with passages from the first half, to wake the heads that retrieve. */
TQ_API tq_status tq_profile_repeat_passages(int32_t *tokens, int64_t count, tq_error *error);

/* No layer has an entry yet. `model` says which model it is for, in any form. */
TQ_API tq_status tq_profile_create(tq_context *context, int64_t layer_count, const char *model,
                                   tq_profile **profile, tq_error *error);
TQ_API void tq_profile_destroy(tq_profile *profile);

typedef struct tq_measure_args {
    uint32_t size;
    int64_t layer;
    int64_t count; /* tokens, from the sequence's first on; at least TQ_MIN_MEASURING_TOKENS */
    /* If other layers read these keys too, count and give their queries as well, with all those of
     * one KV head together. Those layers then need no entry. */
    int64_t query_heads;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim; /* 0: key_dim */
    tq_rows queries;   /* float formats in ordinary memory, as attention gets them: after RoPE */
    tq_rows keys;
    tq_rope rope;

    /* As in tq_attention_args. Attention is causal. */
    float scale;
    float softcap;
    int64_t sliding_window;
    const float *sink_logits;
} tq_measure_args;

/* Makes or replaces a layer's entry, with widths for the profile's tolerance. On a CPU only. */
TQ_API tq_status tq_profile_measure(tq_context *context, tq_profile *profile,
                                    const tq_measure_args *args, tq_error *error);

/* Gives each head the narrowest widths whose squared error, times its reach, is within the
 * tolerance. Whatever that is, keys stay wide enough for max_logit_error, which is 0.7. */
TQ_API tq_status tq_profile_set_tolerance(tq_profile *profile, double tolerance, tq_error *error);
/* Sets the least tolerance at which tq_profile_bits is at most `bits`. If there is none, the
 * message names the smallest size, which is that of a tolerance of INFINITY. */
TQ_API tq_status tq_profile_set_bits(tq_profile *profile, double bits, tq_error *error);
/* For an engine that orders RoPE's channels the other way, as llama.cpp does for Llama: reorders
 * the balances of the layers that have pairs. */
TQ_API tq_status tq_profile_set_pairing(tq_profile *profile, tq_rope_pairing pairing,
                                        tq_error *error);

/* These give zeros for a NULL profile, and for a layer that has no entry. Pointers lead into the
 * profile, and hold until it changes. */
TQ_API const char *tq_profile_model(const tq_profile *profile);
TQ_API int64_t tq_profile_layer_count(const tq_profile *profile);
TQ_API double tq_profile_tolerance(const tq_profile *profile);
/* Bits a value in sealed pages, with means and scales; an exact one counts 16. A layer with a
 * sliding window stops growing, so it counts only if all have one. */
TQ_API double tq_profile_bits(const tq_profile *profile);
TQ_API const tq_layer_profile *tq_profile_layer(const tq_profile *profile, int64_t layer);
TQ_API tq_rope tq_profile_rope(const tq_profile *profile, int64_t layer);
TQ_API int64_t tq_profile_sliding_window(const tq_profile *profile, int64_t layer);

/* As for caches, below: a file loads on any platform, and is replaced atomically. */
TQ_API int64_t tq_profile_saved_bytes(const tq_profile *profile);
TQ_API tq_status tq_profile_save(const tq_profile *profile, void *buffer, int64_t bytes,
                                 tq_error *error);
TQ_API tq_status tq_profile_load(tq_context *context, const void *buffer, int64_t bytes,
                                 tq_profile **profile, tq_error *error);
TQ_API tq_status tq_profile_save_file(const tq_profile *profile, const char *path, tq_error *error);
TQ_API tq_status tq_profile_load_file(tq_context *context, const char *path, tq_profile **profile,
                                      tq_error *error);

/* ---- Row pages ----------------------------------------------------------------------------- */

/* The older kind of page, which also holds tq3_qjl. Both calls give the same bits on every back
 * end. */

typedef struct tq_observe_args {
    uint32_t size;
    int64_t query_heads;
    int64_t kv_heads;
    int64_t query_count;
    int64_t key_dim;
    tq_rows queries;
    float scale;       /* attention's; 0: 1 / sqrt(key_dim) */
    float *query_sums; /* [kv_heads][key_dim] in back-end memory; start from zeros */
} tq_observe_args;

/* Adds the squares of the scaled queries to their KV head's sums. */
TQ_API tq_status tq_observe_queries(tq_context *context, const tq_observe_args *args,
                                    const tq_launch *launch, tq_error *error);

typedef struct tq_seal_args {
    uint32_t size;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim; /* 0: key_dim */
    tq_rows keys;      /* a float format; kv_heads heads of TQ_PAGE_TOKENS rows */
    tq_rows values;
    tq_format key_format; /* the narrowest that the keys may take */
    tq_format value_format;
    const tq_rotation *rotation;

    /* Centre and balance the keys, and widen their format while the predicted error of a logit
     * exceeds max_logit_error, up to the input's own. INFINITY never widens. */
    bool condition_keys;
    float max_logit_error;
    const float *query_sums; /* from tq_observe_queries */
    int64_t observed;        /* the queries in each sum; with 0, unit variance is assumed */
    float scale;             /* attention's; 0: 1 / sqrt(key_dim) */

    /* Head h is written at output + h * tq_seal_slot_bytes(args), and pages[h] describes it. Only
     * the first tq_page_bytes of a slot matter, and may be moved. Both are back-end memory. */
    void *output;
    int64_t output_bytes;
    tq_page *pages;
} tq_seal_args;

/* Both give a multiple of 16, or 0 for a bad format or dimension. */
TQ_API int64_t tq_page_bytes(const tq_page *page, int64_t key_dim, int64_t value_dim);
TQ_API int64_t tq_seal_slot_bytes(const tq_seal_args *args);

/* Compresses one page of every KV head. Refuses a magnitude of 2^120 or more. */
TQ_API tq_status tq_seal_page(tq_context *context, const tq_seal_args *args,
                              const tq_launch *launch, tq_error *error);

/* ---- The cache ----------------------------------------------------------------------------- */

/* The keys and values of one layer of one sequence, in back-end memory:
 *
 *   | sink tokens, exact | sealed pages, compressed | hot window, exact |
 *
 * A call that fails leaves the cache as it was. One thread at a time may use a cache; a cache and
 * its forks may be used at once.
 *
 * On a GPU, given launch->fault, a step waits for the device at most at the edge of a page, and on
 * CUDA and HIP with a profile not at all; docs/gpu.md has the details. A bad value then surfaces in
 * the word, and as the status of the next call that saves, or that seals without a profile; by then
 * it may be stored, so discard the cache.
 *
 * A cache finds its own scratch, unless launch->scratch is large enough. */
typedef struct tq_cache tq_cache;

/* Here zero is a value like any other, so start from tq_cache_default_options. */
typedef struct tq_cache_options {
    uint32_t size;
    int64_t kv_heads;
    int64_t key_dim;
    int64_t value_dim;       /* 0: key_dim */
    tq_format key_format;    /* tq3 */
    tq_format value_format;  /* tq3 */
    tq_format window_format; /* float16 */
    int64_t hot_window;      /* 256: a page is sealed once this many tokens follow it */
    int64_t min_tokens;      /* 2048: nothing is sealed in a shorter sequence */
    int64_t sink_tokens;     /* 4 */
    bool condition_keys;     /* true */
    float max_logit_error;   /* 0.4; INFINITY turns the guard off */
    tq_rotation_kind rotation;
    uint64_t seed;

    /* As in tq_attention_args. */
    float scale;
    float softcap;
    int64_t sliding_window;
    const float *sink_logits; /* in ordinary memory; copied */
    int64_t sink_logit_count; /* 0, or the number of query heads */

    tq_rope rope; /* none; set it if the model has one, or old pages err more than is reported */
    /* Optional; copied. Pages then take their formats and balance from it and never widen, and the
     * cache has no use for key_format, value_format, max_logit_error, `rope` or appended queries.
     */
    const tq_layer_profile *profile;
    /* If not 0, a call that would take tq_cache_info.bytes past this is TQ_ERROR_MEMORY. */
    int64_t max_bytes;
} tq_cache_options;

/* `size` is sizeof *options. */
TQ_API void tq_cache_default_options(tq_cache_options *options, size_t size);

TQ_API tq_status tq_cache_create(tq_context *context, const tq_cache_options *options,
                                 tq_cache **cache, tq_error *error);
TQ_API void tq_cache_destroy(tq_cache *cache);
/* An independent cache with the same contents, which shares every full page. */
TQ_API tq_status tq_cache_fork(const tq_cache *cache, const tq_launch *launch, tq_cache **fork,
                               tq_error *error);

typedef struct tq_step_args {
    uint32_t size;
    int64_t count; /* tokens */
    int64_t query_heads;
    tq_rows queries; /* all in float formats, with `count` rows a head */
    tq_rows keys;
    tq_rows values;
    tq_mutable_rows output;
    float *lse; /* optional, [query_heads][count] */

    /* Speculation: the tokens are held and attended to, but nothing is sealed, freed or learned
     * until tq_cache_commit. Further drafts may follow; any other step has to wait. */
    bool draft;

    /* Optional. Polled on the calling thread between the pages of a long call. */
    bool (*should_stop)(void *user);
    void *user;
} tq_step_args;

/* Appends the tokens, attends causally, and seals what has cooled. The stored bytes do not depend
 * on how a sequence is cut into steps. */
TQ_API tq_status tq_cache_step(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                               tq_error *error);
/* Steps caches[i] by args[i], spread over the threads, or on a GPU in shared launches. The caches
 * are distinct and share a context. If one fails, none changes. */
TQ_API tq_status tq_cache_step_batch(tq_cache *const *caches, const tq_step_args *args,
                                     int64_t count, const tq_launch *launch, tq_error *error);
/* A step without attention. Queries are optional, and improve the keys' balance. */
TQ_API tq_status tq_cache_append(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                                 tq_error *error);
/* Attention alone, by queries that stand at the last `count` positions. */
TQ_API tq_status tq_cache_attend(tq_cache *cache, const tq_step_args *args, const tq_launch *launch,
                                 tq_error *error);
/* Keeps the first `accepted` drafted tokens, as though the others had never been drafted. */
TQ_API tq_status tq_cache_commit(tq_cache *cache, int64_t accepted, const tq_launch *launch,
                                 tq_error *error);
/* Keeps the first `length` tokens. A sealed page that is cut returns to the window decoded, and its
 * rows gain no error when it is sealed again. Query statistics stay, unless no more than the sink
 * tokens do. TQ_ERROR_STATE if a sliding window has freed tokens that the next query would see. */
TQ_API tq_status tq_cache_truncate(tq_cache *cache, int64_t length, const tq_launch *launch,
                                   tq_error *error);
/* A cut into sealed pages leaves the newest tokens compressed, which costs accuracy. To go on from
 * `length` with as many exact tokens as a cache that was never cut, keep this many, which is at
 * most `length`, and compute the others again. */
TQ_API int64_t tq_cache_resume_length(const tq_cache *cache, int64_t length);

typedef struct tq_cache_info {
    uint32_t size;
    int64_t length;       /* every token seen, drafts included */
    int64_t drafted;      /* tokens that await tq_cache_commit */
    int64_t first_held;   /* a sliding window has freed the tokens before this one */
    int64_t bytes;        /* all that the cache holds, shared pages included */
    int64_t shared_bytes; /* the part of that which forks hold too */
} tq_cache_info;

typedef struct tq_head_report {
    uint32_t size;
    int64_t key_pages[16];  /* sealed pages, by the tq_format of their keys */
    int64_t bytes;          /* of this head's sinks, pages and window */
    float mean_logit_error; /* as predicted, over the sealed pages */
    float max_logit_error;
    int64_t value_pages[16];
    int64_t pages_over_limit; /* predicted to err beyond max_logit_error, or the profile's */
    int64_t guessed_pages;    /* sealed before enough queries were seen to predict their error */
} tq_head_report;

TQ_API int64_t tq_cache_length(const tq_cache *cache);
/* Set the `size` of the struct that each of these fills. options->sink_logits and options->profile
 * then point into the cache. With a profile, a report reads the pages: on a GPU, wait for the last
 * step first. */
TQ_API tq_status tq_cache_get_options(const tq_cache *cache, tq_cache_options *options,
                                      tq_error *error);
TQ_API tq_status tq_cache_get_info(const tq_cache *cache, tq_cache_info *info, tq_error *error);
TQ_API tq_status tq_cache_report(const tq_cache *cache, int64_t head, tq_head_report *report,
                                 tq_error *error);
/* What distinct caches hold together: a page that several of them share counts once. */
TQ_API tq_status tq_cache_batch_bytes(tq_cache *const *caches, int64_t count, int64_t *bytes,
                                      tq_error *error);
/* Bounds on tq_cache_info.bytes after `tokens` tokens on a CPU, before anything is allocated: the
 * least if the guard widens no page and a head's pages share one balance, the most if neither
 * holds for any page. With a profile the two are equal. Drafts, and a cut page until it is sealed
 * again, come on top. */
TQ_API tq_status tq_cache_estimate(const tq_cache_options *options, int64_t tokens, int64_t *least,
                                   int64_t *most, tq_error *error);
/* The same for the most that a cache holds on its way to `tokens`, which is what max_bytes limits.
 * It shrinks whenever it seals, and most of all at min_tokens. */
TQ_API tq_status tq_cache_estimate_peak(const tq_cache_options *options, int64_t tokens,
                                        int64_t *least, int64_t *most, tq_error *error);

/* Writes the tokens from first_held on, kv_heads heads each. Keys and values are both float32, or
 * both in the window's format. */
TQ_API tq_status tq_cache_decode(const tq_cache *cache, const tq_mutable_rows *keys,
                                 const tq_mutable_rows *values, const tq_launch *launch,
                                 tq_error *error);
/* The same for `count` tokens from the position `first` on. With a fault word, it waits for a GPU
 * only to decode row pages. */
TQ_API tq_status tq_cache_decode_range(const tq_cache *cache, int64_t first, int64_t count,
                                       const tq_mutable_rows *keys, const tq_mutable_rows *values,
                                       const tq_launch *launch, tq_error *error);

/* A saved cache carries all its options, and loads on any platform and back end. Commit drafts
 * first. Buffers are in ordinary memory, and paths are UTF-8. */
TQ_API int64_t tq_cache_saved_bytes(const tq_cache *cache);
TQ_API tq_status tq_cache_save(const tq_cache *cache, void *buffer, int64_t bytes,
                               const tq_launch *launch, tq_error *error);
TQ_API tq_status tq_cache_load(tq_context *context, const void *buffer, int64_t bytes,
                               tq_cache **cache, tq_error *error);
/* Replaces the file atomically: after a full disk or a kill, the old one is whole. */
TQ_API tq_status tq_cache_save_file(const tq_cache *cache, const char *path,
                                    const tq_launch *launch, tq_error *error);
TQ_API tq_status tq_cache_load_file(tq_context *context, const char *path, tq_cache **cache,
                                    tq_error *error);

/* A file of your own layout, such as all the layers of a model, written as tq_cache_save_file
 * writes. Nothing is at `path` until tq_file_close, which frees the tq_file whatever it returns.
 * With `keep`, it replaces the old file, unless a write has failed; without, it leaves no trace. */
typedef struct tq_file tq_file;
TQ_API tq_status tq_file_create(const char *path, tq_file **file, tq_error *error);
TQ_API tq_status tq_file_write(tq_file *file, const void *data, int64_t bytes, tq_error *error);
TQ_API tq_status tq_file_close(tq_file *file, bool keep, tq_error *error);
/* Appends the cache's tq_cache_saved_bytes, with no copy of them in memory. */
TQ_API tq_status tq_cache_save_into(const tq_cache *cache, tq_file *file, const tq_launch *launch,
                                    tq_error *error);
/* Loads a saved cache of `bytes` bytes a piece at a time, in no set order. `read` copies the piece
 * at `offset` from the cache's first byte, or returns false, which gives TQ_ERROR_IO. */
typedef bool (*tq_read_function)(void *user, int64_t offset, void *to, int64_t bytes);
TQ_API tq_status tq_cache_load_with(tq_context *context, tq_read_function read, void *user,
                                    int64_t bytes, tq_cache **cache, tq_error *error);

/* ---- Paged batches ------------------------------------------------------------------------- */

/* For engines that keep all sequences in pools of blocks; docs/paged.md has a picture. A layer has
 * two pools, and each request a table for each, whose entry e belongs to the positions from
 * e * TQ_PAGE_TOKENS on. `window` holds recent tokens exact, and `pages` the sink tokens and the
 * sealed pages. Their bytes equal those of a cache with the same options.
 *
 * For each step of a batch, call tq_paged_append, tq_paged_seal and tq_paged_attend in that order.
 * They keep no state, so to take tokens back, just pass a shorter length. Given launch->scratch and
 * launch->fault they allocate nothing and wait for nothing, and a captured graph serves any later
 * contents of the tables, `starts` and `lengths`. Any number of threads may share a layer. */
typedef struct tq_paged_layer tq_paged_layer;

typedef struct tq_paged_sizes {
    uint32_t size;
    int64_t page_block_bytes; /* both are multiples of 128 */
    int64_t window_block_bytes;
    int64_t first_page_entry; /* page p is in this entry plus p, and the sink tokens in entry 0 */
    int64_t window_tokens;    /* a query, and those before it whose window blocks it may read */
} tq_paged_sizes;

/* The options need a profile, min_tokens of 0, at most TQ_PAGE_TOKENS sink tokens, and a hot window
 * that is a multiple of TQ_PAGE_TOKENS. Set sizes->size. */
TQ_API tq_status tq_paged_get_sizes(const tq_cache_options *options, tq_paged_sizes *sizes,
                                    tq_error *error);
TQ_API tq_status tq_paged_layer_create(tq_context *context, const tq_cache_options *options,
                                       tq_paged_layer **layer, tq_error *error);
TQ_API void tq_paged_layer_destroy(tq_paged_layer *layer);

/* All in back-end memory. An entry that is needed and is not a block of the pool is never followed:
 * it is TQ_ERROR_VALUE, through launch->fault if that is set. */
typedef struct tq_paged_pool {
    void *data; /* aligned to 16 */
    int64_t blocks;
    int64_t block_stride; /* a multiple of 16; 0: blocks follow each other */
    const int32_t *table; /* entry e of request r is table[r * table_stride + e] */
    int64_t table_stride; /* in entries; 0: table_width */
} tq_paged_pool;

typedef struct tq_paged_args {
    uint32_t size;
    int64_t requests;
    int64_t tokens;      /* rows of the arrays below, padding included */
    int64_t query_heads; /* 0: kv_heads */
    int64_t table_width; /* entries of each request that may be used */
    /* In back-end memory. Request r brings the rows from starts[r] up to starts[r + 1], and they
     * end its sequence of lengths[r] tokens. A request with no rows is skipped, and so is a row of
     * none. */
    const int32_t *starts;
    const int32_t *lengths;
    tq_paged_pool pages;
    tq_paged_pool window;

    /* Float formats. Appending reads the first two, and attending takes the others. */
    tq_rows keys;
    tq_rows values;
    tq_rows queries;
    tq_mutable_rows output;
} tq_paged_args;

/* Enough for any of the three calls. It depends on the four counts and the number of threads. */
TQ_API tq_status tq_paged_scratch_bytes(const tq_paged_layer *layer, const tq_paged_args *args,
                                        const tq_launch *launch, int64_t *bytes, tq_error *error);
/* Stores the new tokens. Refuses the values that a cache refuses. */
TQ_API tq_status tq_paged_append(const tq_paged_layer *layer, const tq_paged_args *args,
                                 const tq_launch *launch, tq_error *error);
/* Seals each page that a new token has made due. */
TQ_API tq_status tq_paged_seal(const tq_paged_layer *layer, const tq_paged_args *args,
                               const tq_launch *launch, tq_error *error);
/* Attends causally. As in a cache, a query sees a page sealed only if an earlier token made it due,
 * so results do not depend on how a sequence is cut into steps. */
TQ_API tq_status tq_paged_attend(const tq_paged_layer *layer, const tq_paged_args *args,
                                 const tq_launch *launch, tq_error *error);

#ifdef __cplusplus
}
#endif

#endif
