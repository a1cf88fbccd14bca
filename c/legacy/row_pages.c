/* A migrated page has the codes that the row page had. Its scales are rounded to bfloat16, and take
 * over a power of two from the balance, whose least factor is then from 1 to 2. */
#include "legacy/row_pages.h"

#include <inttypes.h>

#include "api/profiles.h"
#include "backend/describe.h"
#include "cpu/tile_codes.h"

typedef struct old_side {
    const uint8_t *rows;
    const uint8_t *means; /* or NULL for zeros */
    int kind;             /* TQ_KEYS or TQ_VALUES */
    int dim;
    int exponent; /* that the scales gain */
} old_side;

int64_t tq_row_page_bytes(const tq_page *page, int64_t key_dim, int64_t value_dim) {
    const int64_t rows = tq_row_bytes((tq_format)page->key_format, key_dim) +
                         tq_row_bytes((tq_format)page->value_format, value_dim);
    return TQ_PAGE * rows + (page->holds_balance ? tq_held_balance_bytes(2 * (int)key_dim) : 0);
}

/* One that is not finite stays so, and fails the call that meets it. */
static float migrate_scale(float scale, int exponent) {
    if (!tq_is_finite(scale)) return INFINITY;
    return tq_round_to_bf16(copysignf(tq_shift_exponent(fabsf(scale), exponent), scale));
}

static float scale_in(const uint8_t *block, int format, int plane) {
    uint32_t header;
    memcpy(&header, block, sizeof header);
    return tq_scale_in_header(header, format, plane);
}

/* The rows are in place already. */
static void rescale_blocks(const old_side *from, tq_side to, int block) {
    uint8_t *own = (uint8_t *)to.data + tq_block_offset(to.format, block * TQ_BLOCK);
    for (int token = 0; token < TQ_PAGE; token++, own += to.stride) {
        const uint32_t header =
            tq_header_of_two(migrate_scale(scale_in(own, to.format, 0), from->exponent),
                             migrate_scale(scale_in(own, to.format, 1), from->exponent));
        memcpy(own, &header, sizeof header);
    }
}

static void tile_block(const old_side *from, tq_side to, int block) {
    const tq_plane plane = {.bits = tq_bits(to.format),
                            .size = tq_block_size(from->dim, block * TQ_BLOCK)};
    const tq_tiled_part part = tq_tiled_part_of(plane.bits, from->dim, block);
    uint8_t *side = (uint8_t *)to.data;
    const uint8_t *own = from->rows + tq_block_offset(to.format, block * TQ_BLOCK);
    tq_code_matrix codes;
    for (int token = 0; token < TQ_PAGE; token++, own += to.stride) {
        const uint16_t scale =
            tq_to_bf16(migrate_scale(scale_in(own, to.format, 0), from->exponent));
        memcpy(side + part.scales + token * sizeof scale, &scale, sizeof scale);
        tq_unpack_row_codes(&plane, own + TQ_SCALE_BYTES, codes[token]);
    }
    tq_write_tiles(&plane, from->kind, codes, side + part.codes);
}

static void migrate_side(const old_side *from, tq_side to) {
    const bool is_tiled = tq_lies_in_tiles(to.format);
    if (!is_tiled) memcpy((uint8_t *)to.data, from->rows, (size_t)TQ_PAGE * (size_t)to.stride);
    for (int block = 0; tq_is_quantized(to.format) && block < tq_block_count(from->dim); block++) {
        const int first = block * TQ_BLOCK;
        if (from->means) {
            memcpy((uint8_t *)tq_means_of(to, from->dim, block),
                   from->means + tq_bytes_per_row(TQ_BF16, first),
                   (size_t)tq_bytes_per_row(TQ_BF16, tq_min(TQ_BLOCK, from->dim - first)));
        }
        (is_tiled ? tile_block : rescale_blocks)(from, to, block);
    }
}

/* Divides the factors by the power of two that it gives. False if sealing made no such balance. */
static bool migrate_balance(uint16_t *factors, int dim, int *exponent) {
    uint16_t least = UINT16_MAX;
    for (int c = 0; c < dim; c++) {
        if (factors[c] >= tq_to_bf16(INFINITY)) return false; /* or negative */
        if (factors[c] < least) least = factors[c];
    }
    *exponent = tq_prescale_exponent(tq_bits_of(tq_from_bf16(least)));
    for (int c = 0; c < dim; c++) {
        factors[c] = tq_to_bf16(tq_shift_exponent(tq_from_bf16(factors[c]), -*exponent));
    }
    return tq_is_safe_balance(factors, dim);
}

tq_status tq_migrate_row_page(const void *row_page, int64_t bytes, int64_t key_dim,
                              int64_t value_dim, const tq_page *page, tq_error *error) {
    TQ_TRY(tq_check_pointer(row_page, "row_page", error));
    TQ_TRY(tq_check_pointer(page, "page", error));
    TQ_TRY(tq_check_pointer(page->data, "page->data", error));
    TQ_TRY(tq_check_alignment(page->data, TQ_PAGE_ALIGNMENT, "page->data", error));
    TQ_TRY(tq_check_format((tq_format)page->key_format, TQ_NEED_ANY, "key_format", error));
    TQ_TRY(tq_check_format((tq_format)page->value_format, TQ_NEED_ANY, "value_format", error));
    TQ_TRY(tq_import_head_dims(key_dim, &value_dim, error));
    if (page->holds_balance && !tq_is_quantized(page->key_format)) {
        return TQ_FAIL(error, TQ_ERROR_FILE, "a row page's float keys are never conditioned");
    }
    const int64_t expected = tq_row_page_bytes(page, key_dim, value_dim);
    if (bytes != expected) {
        return TQ_FAIL(error, TQ_ERROR_FILE,
                       "such a row page must hold %" PRId64 " bytes, not %" PRId64, expected,
                       bytes);
    }

    memset(page->data, 0, (size_t)tq_page_bytes(page, key_dim, value_dim));
    const tq_page_view view = tq_view_of(page, key_dim, value_dim);
    const old_side values = {row_page, NULL, TQ_VALUES, (int)value_dim};
    old_side keys = {values.rows + TQ_PAGE * view.values.stride, NULL, TQ_KEYS, (int)key_dim};
    if (page->holds_balance) {
        const size_t balance_bytes = (size_t)tq_bytes_per_row(TQ_BF16, keys.dim);
        keys.means = keys.rows + TQ_PAGE * view.keys.stride;
        uint16_t *balance = memcpy((void *)view.balance, keys.means + balance_bytes, balance_bytes);
        if (!migrate_balance(balance, keys.dim, &keys.exponent)) {
            return TQ_FAIL(error, TQ_ERROR_FILE, "a row page's balance is out of range");
        }
    }
    migrate_side(&values, view.values);
    migrate_side(&keys, view.keys);
    return TQ_OK;
}
