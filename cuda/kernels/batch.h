// The kernels that take in the tokens of a tq_batch, and seal the pages that they make due.
#pragma once

#include "kernels/requests.h"
#include "kernels/tiling.h"

namespace tq::gpu {

constexpr int kStoreThreads = 128;
constexpr int kStoreRows = kStoreThreads / kOctet;

TQ_DEVICE uint8_t *writable_row(const tq_token_rows &rows, int token) {
    return const_cast<uint8_t *>(rows.data) + token * rows.stride;
}

// ---- Appending: an octet for each token of each head
// ---------------------------------------------

// Returns the row's largest magnitude. An octet that has no row reads and writes nothing.
TQ_DEVICE uint32_t store_row(const tq_kernel_rows &from, int head, int row, const tq_token_rows &to,
                             int token, int dim, bool exists) {
    uint32_t largest = 0;
    TQ_NO_UNROLL
    for (int first = 0; first < dim; first += TQ_BLOCK) {
        OctetShare<TQ_BLOCK> share = {};
        if (exists) {
            share = load_share<decltype(share)>(row_at(from, head, row), from.format, first, dim);
            store_share(writable_row(to, token), to.format, first, dim, share);
        }
        largest = tq_max(largest, largest_magnitude(share));
    }
    return largest;
}

TQ_KERNEL(kStoreThreads, 1) append_batch_kernel(TQ_KERNEL_ARGUMENT tq_batch batch) {
    await_earlier_kernels();
    report_bad_requests(batch, kStoreThreads);
    const int index = block_index() * kStoreRows + thread_index() / kOctet;
    const int head = index % batch.kv_heads;
    const int token = index / batch.kv_heads;
    const int request = tq_request_of(&batch, token);
    const tq_sequence sequence = tq_sequence_of(&batch, request);
    const int row = token - sequence.start;

    bool exists = row >= 0 && row < sequence.count;
    tq_place place = {};
    tq_stretch to = {};
    if (exists) {
        place = tq_exact_place(&batch, sequence, static_cast<int>(sequence.position) + row);
        to = tq_stretch_at(&batch, sequence, request, head, place);
        exists = check_block(batch, request, to);
    }
    const int slot = place.tokens.begin;
    const uint32_t key = store_row(sequence.keys, head, row, to.keys, slot, batch.key_dim, exists);
    const uint32_t value =
        store_row(sequence.values, head, row, to.values, slot, batch.value_dim, exists);
    if (key >= batch.key_limit) {
        report(batch.fault, key < TQ_INFINITY_BITS ? TQ_FAULT_KEY_RANGE : TQ_FAULT_KEY, head,
               token);
    }
    if (value >= batch.value_limit) {
        report(batch.fault, value < TQ_INFINITY_BITS ? TQ_FAULT_VALUE_RANGE : TQ_FAULT_VALUE, head,
               token);
    }
}

// ---- Sealing
// -------------------------------------------------------------------------------------

TQ_DEVICE int count_due_pages(const tq_batch &batch, int request) {
    if (request >= batch.requests) return 0;
    const tq_sequence sequence = tq_sequence_of(&batch, request);
    return sequence.count > 0 ? sequence.due.end - sequence.due.begin : 0;
}

// `index` counts the parts of the request's due pages.
TQ_DEVICE void seal_due_part(const tq_batch &batch, int request, int index) {
    const int parts = parts_of_page(batch.key_dim, batch.value_dim);
    const int head = index / parts % batch.kv_heads;
    const tq_sequence sequence = tq_sequence_of(&batch, request);
    const int start =
        sequence.tiled.begin + (sequence.due.begin + index / parts / batch.kv_heads) * TQ_PAGE;
    const auto memory_at = [&](const tq_place &place) {
        return tq_stretch_at(&batch, sequence, request, head, place);
    };
    // After the sinks, a page's rows lie in two blocks of an engine's window.
    const tq_place first = tq_exact_place(&batch, sequence, start);
    const tq_stretch early = memory_at(first);
    const tq_stretch late = memory_at(tq_exact_place(&batch, sequence, start + TQ_PAGE - 1));
    const tq_stretch page = memory_at({TQ_IN_SEALED, start, {0, TQ_PAGE}});
    if (!check_block(batch, request, early) || !check_block(batch, request, late) ||
        !check_block(batch, request, page)) {
        return;
    }
    const Part part = find_part(page, head, index % parts, batch.key_dim, batch.value_dim);
    const int token = first.tokens.begin + own_token();
    const tq_stretch from = token < TQ_PAGE ? early : late;
    const tq_token_rows rows =
        part.side == TQ_KEYS ? tq_token_rows{from.keys} : tq_token_rows{from.values};
    seal_part(part, {writable_row(rows, token % TQ_PAGE), rows.format, start + own_token(), true},
              false, batch.key_rotation, batch.fault);
}

// In most steps of a large batch few pages are due, and only the device knows which. So a grid that
// just fills the GPU reads all the requests, and its thread blocks take the parts in turn.
TQ_KERNEL(kTilingThreads, 1) seal_batch_kernel(TQ_KERNEL_ARGUMENT tq_batch batch) {
    await_earlier_kernels();
    report_bad_requests(batch, kTilingThreads);
    if (tq_is_in_pools(&batch) && !tq_seals_pages(batch.pools.rule)) return;
    int next = block_index();
    TQ_NO_UNROLL
    for (int base = 0; base < batch.requests; base += kWarp) {
        const int parts = count_due_pages(batch, base + lane_index()) * batch.kv_heads *
                          parts_of_page(batch.key_dim, batch.value_dim);
        if (!any_lane(parts > 0)) continue;
        TQ_NO_UNROLL
        for (int lane = 0; lane < tq_min(kWarp, batch.requests - base); lane++) {
            const auto count = static_cast<int>(shuffle(static_cast<uint32_t>(parts), lane));
            for (; next < count; next += block_count()) {
                seal_due_part(batch, base + lane, next);
                sync_block();
            }
            next -= count;
        }
    }
}

} // namespace tq::gpu
