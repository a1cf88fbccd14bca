#include "layer/setup.h"

#include <math.h>
#include <string.h>

#include "format/guard.h"

static int64_t sink_logits_bytes(const tq_cache_options *options) {
    return options->sink_logit_count * (int64_t)sizeof(float);
}

static int64_t heads_bytes(const tq_cache_options *options) {
    return options->profile ? options->kv_heads * (int64_t)sizeof(tq_head_profile) : 0;
}

static int64_t balances_bytes(const tq_cache_options *options) {
    return options->profile ? options->kv_heads * tq_balance_bytes(options) : 0;
}

static int64_t host_bytes(const tq_cache_options *options) {
    return (int64_t)sizeof(tq_cache_setup) + sink_logits_bytes(options) + heads_bytes(options) +
           balances_bytes(options);
}

int64_t tq_setup_bytes(const tq_cache_options *options) {
    const size_t matrices = options->rotation == TQ_ROTATION_DENSE ? sizeof(tq_dense_matrices) : 0;
    return host_bytes(options) + sink_logits_bytes(options) + balances_bytes(options) +
           (int64_t)(sizeof(tq_rotation) + matrices);
}

static const void *keep(char **at, const void *from, int64_t bytes) {
    if (bytes == 0) return NULL;
    *at += bytes;
    return memcpy(*at - bytes, from, (size_t)bytes);
}

static tq_status keep_arrays(tq_cache_setup *setup, tq_error *error) {
    tq_cache_options *options = &setup->options;
    char *at = (char *)setup->arrays;
    options->sink_logits = keep(&at, options->sink_logits, sink_logits_bytes(options));
    if (options->profile) {
        tq_layer_profile *profile = &setup->profile;
        *profile = *options->profile;
        profile->heads = keep(&at, profile->heads, heads_bytes(options));
        profile->balances = keep(&at, profile->balances, balances_bytes(options));
        options->profile = profile;
    }
    TQ_TRY(tq_buffer_upload(setup->context, &setup->sink_logits, options->sink_logits,
                            sink_logits_bytes(options), NULL, error));
    return tq_buffer_upload(setup->context, &setup->balances, setup->profile.balances,
                            balances_bytes(options), NULL, error);
}

/* Now, rather than at the first seal, which may come after hours. */
static tq_status check_served(const tq_context *context, const tq_cache_options *options,
                              tq_error *error) {
    TQ_TRY(tq_check_served(context, options->window_format, "window_format", error));
    for (int64_t head = 0; options->profile && head < options->kv_heads; head++) {
        const tq_head_profile *widths = &options->profile->heads[head];
        TQ_TRY(tq_check_served(context, widths->key_format, "the profile", error));
        TQ_TRY(tq_check_served(context, widths->value_format, "the profile", error));
    }
    if (options->profile) return TQ_OK;

    TQ_TRY(tq_check_served(context, options->key_format, "key_format", error));
    const bool is_guarded = options->condition_keys && options->max_logit_error < INFINITY;
    const int ladder = tq_seals_tiled_pages(options) ? TQ_FINE_LADDER : TQ_ROW_LADDER;
    for (int format = (int)options->key_format; is_guarded && tq_is_quantized(format);) {
        format = tq_wider_format(ladder, format, (int)options->window_format);
        /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): every step is a format */
        TQ_TRY(tq_check_served(context, (tq_format)format, "the guard", error));
    }
    return tq_check_served(context, options->value_format, "value_format", error);
}

tq_status tq_setup_create(tq_context *context, const tq_cache_options *options,
                          tq_cache_setup **created, tq_error *error) {
    TQ_TRY(check_served(context, options, error));
    void *memory = NULL;
    TQ_TRY(tq_host_allocate(context, host_bytes(options), &memory, error));
    tq_cache_setup *setup = *created = memset(memory, 0, sizeof *setup);
    atomic_init(&setup->holders, 1);
    setup->context = context;
    setup->options = *options;
    setup->scale = options->scale;
    TQ_TRY(keep_arrays(setup, error));
    TQ_TRY(tq_import_scale(&setup->scale, options->key_dim, error));
    TQ_TRY(tq_rotation_create(context, options->rotation, options->seed, &setup->rotation, error));
    const tq_rotation *rotation = setup->rotation;
    return tq_import_rotation(context, &rotation, error);
}

void tq_setup_release(tq_cache_setup *setup) {
    if (!setup || atomic_fetch_sub(&setup->holders, 1) > 1) return;
    tq_rotation_destroy(setup->rotation);
    tq_buffer_release(setup->context, &setup->sink_logits);
    tq_buffer_release(setup->context, &setup->balances);
    tq_host_free(setup->context, setup, host_bytes(&setup->options));
}
