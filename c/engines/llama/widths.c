#include "widths.h"

#include <inttypes.h>
#include <stdlib.h>

#include "measure.h"
#include "nodes.h"
#include "report.h"

static bool use_model(widths *w, const model *m) {
    tq_profile_destroy(w->profile);
    w->profile = NULL;
    w->model = m;
    if (!m || m->widths == NO_WIDTHS) return false;
    tq_error error;
    return !m->saved_profile ||
           tq_profile_load(context, m->saved_profile, m->saved_bytes, &w->profile, &error) ==
               TQ_OK ||
           report("%s", error.message);
}

bool open_widths(widths *w) {
    w->is_measuring = is_measuring();
    return w->is_measuring || w->model || use_model(w, newest_model());
}

void close_widths(widths *w) { tq_profile_destroy(w->profile); }

bool has_widths(const widths *w, int64_t layer_index) {
    return w->is_measuring || w->model->widths == ALL_8_BITS ||
           tq_profile_layer(w->profile, layer_index);
}

static bool report_other_model(const tq_layer_profile *entry, int64_t layer_index) {
    return report("the profile is for another model, whose layer %" PRId64 " has %" PRId64
                  " KV heads with keys of %" PRId64 " and values of %" PRId64,
                  layer_index, entry->kv_heads, entry->key_dim, entry->value_dim);
}

bool check_row_widths(const widths *w, int64_t layer_index, int64_t keys, int64_t values) {
    const tq_layer_profile *entry = tq_profile_layer(w->profile, layer_index);
    return !entry || w->model->widths != GIVEN_PROFILE ||
           (keys == entry->kv_heads * entry->key_dim &&
            values == entry->kv_heads * entry->value_dim) ||
           report_other_model(entry, layer_index);
}

static bool compress_to_8_bits(widths *w, layer *l, tq_layer_profile shape) {
    tq_head_profile *heads = calloc((size_t)shape.kv_heads, sizeof *heads);
    for (int64_t head = 0; heads && head < shape.kv_heads; head++) {
        heads[head] = (tq_head_profile){TQ_FORMAT_TQ8, TQ_FORMAT_TQ8};
    }
    shape.heads = heads;
    shape.max_logit_error = 0.7f; /* as in a profile */
    const bool is_done = heads && compress_layer(l, &shape, &w->fit);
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

bool apply_widths(widths *w, layer *l, host_graph *graph, const tensor *attention) {
    if (!w->is_model_sure) {
        const model *sure = model_of_graph(w->model, graph);
        if (!sure || !use_model(w, sure)) return false;
        w->is_model_sure = true;
    }
    const attention_node node = read_attention(attention);
    const tq_layer_profile shape = {
        .kv_heads = node.kv_heads, .key_dim = node.key_dim, .value_dim = node.value_dim};
    if (!match_pairing(w->profile, l->index, rope_of(node.queries).pairing)) return false;
    const tq_layer_profile *entry = tq_profile_layer(w->profile, l->index);
    if (entry && (entry->kv_heads != shape.kv_heads || entry->key_dim != shape.key_dim ||
                  entry->value_dim != shape.value_dim)) {
        return report_other_model(entry, l->index);
    }
    return (entry ? compress_layer(l, entry, &w->fit) : compress_to_8_bits(w, l, shape)) ||
           report("cannot reserve addresses for the pages of layer %" PRId64, l->index);
}
