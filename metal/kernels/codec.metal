/* Quantize and dequantize: a team for each block. The grid is groups of rows by blocks. */
#include "kernels/encode.metal"

inline int64_t team_row(int dim, uint group, int rank) {
    const int width = tq_mtl_team_width(dim);
    return int64_t(group) * (TQ_MTL_THREADS / width) + rank / width;
}

inline Place team_place(int dim, uint block, int rank) {
    return place_in(dim, int(block), rank % tq_mtl_team_width(dim));
}

kernel void quantize_rows(constant tq_gpu_codec &args [[buffer(0)]],
                          threadgroup Codebooks &books [[threadgroup(0)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint rank [[thread_index_in_threadgroup]]) {
    load_codebooks(books, centroid_halves, int(rank));
    const int64_t row = team_row(args.dim, group.x, int(rank));
    const Place place = team_place(args.dim, group.y, int(rank));
    if (row >= args.count || !in_team(place)) return;

    const float4 quartet = load_quartet(row_address(args.input, 0, row), args.input.format,
                                        first_channel(place), args.dim);
    const int fault = quantize_block(books, quartet, row_address(args.output, 0, row),
                                     args.output.format, args.unbiased != 0, args.rotation, place);
    if (fault != 0) report(args.fault, fault, TQ_FAULT_NO_HEAD, row);
}

kernel void dequantize_rows(constant tq_gpu_codec &args [[buffer(0)]],
                            threadgroup Codebooks &books [[threadgroup(0)]],
                            uint3 group [[threadgroup_position_in_grid]],
                            uint rank [[thread_index_in_threadgroup]]) {
    load_codebooks(books, centroid_halves, int(rank));
    const int64_t row = team_row(args.dim, group.x, int(rank));
    const Place place = team_place(args.dim, group.y, int(rank));
    if (row >= args.count || !in_team(place)) return;

    bool finite = true;
    const float4 sum = dequantize_block(books, row_address(args.input, 0, row), args.input.format,
                                        args.rotation, place, finite);
    if (!finite) report(args.fault, TQ_FAULT_SCALE, TQ_FAULT_NO_HEAD, row);
    store_quartet(row_address(args.output, 0, row), args.output.format, first_channel(place),
                  args.dim, saturate_to(args.output.format, sum));
}
