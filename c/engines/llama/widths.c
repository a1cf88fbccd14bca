#include "widths.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "measure.h"
#include "nodes.h"
#include "report.h"

bool open_widths(widths *w) {
    if (w->profile || w->is_8_bits || w->is_measuring) return true;
    const char *choice = getenv("TURBOQUANT_LLAMA_PROFILE");
    w->is_measuring = is_measuring();
    if (w->is_measuring) return true;
    if (!choice || !*choice) {
        return report("set TURBOQUANT_LLAMA_PROFILE to the model's profile, or start the program "
                      "with `turboquant-c llama --`");
    }
    w->is_8_bits = strcmp(choice, "tq8") == 0;
    tq_error error;
    return w->is_8_bits || tq_profile_load_file(context, choice, &w->profile, &error) == TQ_OK ||
           report("cannot use the profile %s: %s", choice, error.message);
}

void close_widths(widths *w) { tq_profile_destroy(w->profile); }

bool has_widths(const widths *w, int64_t layer_index) {
    return !w->profile || tq_profile_layer(w->profile, layer_index);
}

static bool report_other_model(const tq_layer_profile *entry, int64_t layer_index) {
    return report("the profile is for another model, whose layer %" PRId64 " has %" PRId64
                  " KV heads with keys of %" PRId64 " and values of %" PRId64,
                  layer_index, entry->kv_heads, entry->key_dim, entry->value_dim);
}

bool check_row_widths(const widths *w, int64_t layer_index, int64_t keys, int64_t values) {
    const tq_layer_profile *entry = tq_profile_layer(w->profile, layer_index);
    return !entry ||
           (keys == entry->kv_heads * entry->key_dim &&
            values == entry->kv_heads * entry->value_dim) ||
           report_other_model(entry, layer_index);
}

static bool compress_to_8_bits(layer *l, tq_layer_profile shape) {
    tq_head_profile *heads = calloc((size_t)shape.kv_heads, sizeof *heads);
    for (int64_t head = 0; heads && head < shape.kv_heads; head++) {
        heads[head] = (tq_head_profile){TQ_FORMAT_TQ8, TQ_FORMAT_TQ8};
    }
    shape.heads = heads;
    const bool is_done = heads && compress_layer(l, &shape);
    free(heads);
    return is_done;
}

/* The GGUF of a Llama orders RoPE's channels otherwise than its checkpoint does. */
static bool match_pairing(tq_profile *profile, int64_t layer_index, tq_rope_pairing pairing) {
    const tq_rope_pairing measured = tq_profile_rope(profile, layer_index).pairing;
    tq_error error;
    return pairing == TQ_ROPE_NONE || measured == TQ_ROPE_NONE || measured == pairing ||
           tq_profile_set_pairing(profile, pairing, &error) == TQ_OK || report("%s", error.message);
}

bool apply_widths(widths *w, layer *l, const tensor *attention) {
    const attention_node node = read_attention(attention);
    const tq_layer_profile shape = {
        .kv_heads = node.kv_heads, .key_dim = node.key_dim, .value_dim = node.value_dim};
    if (!match_pairing(w->profile, l->index, rope_of(node.queries).pairing)) return false;
    const tq_layer_profile *entry = tq_profile_layer(w->profile, l->index);
    if (entry && entry->kv_heads != shape.kv_heads) return report_other_model(entry, l->index);
    return (entry ? compress_layer(l, entry) : compress_to_8_bits(l, shape)) ||
           report("cannot reserve addresses for the pages of layer %" PRId64, l->index);
}
