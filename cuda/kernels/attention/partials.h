// What attention's kernels leave in the scratch for each split of the keys, and combine.h joins.
#pragma once

#include "format/batch.h"
#include "kernels/rows.h"

namespace tq::gpu {

// The softmax's denominator is sum * e^peak. With nothing seen, the peak is the lowest float.
struct alignas(8) Denominator {
    float peak;
    float sum;
};

// A partial result is TQ_BLOCK floats of output, normalized and rotated back, and a Denominator.
// The rows are those of all the batch's tokens, with a KV head's queries of one token together.
struct Partials {
    float *outputs;
    Denominator *denominators;
    int rows;
    int value_blocks;
    int splits;

    TQ_DEVICE int64_t index(int kv_head, int row, int value_block, int split) const {
        return ((int64_t{kv_head} * rows + row) * value_blocks + value_block) * splits + split;
    }
};

struct BatchArgs {
    tq_batch batch;
    Partials partials;
    bool continues; // they already hold an earlier launch's tokens
};

constexpr int64_t kPartialBytes = TQ_BLOCK * sizeof(float) + sizeof(Denominator);

} // namespace tq::gpu
