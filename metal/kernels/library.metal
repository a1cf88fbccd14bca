/* Every kernel. The build puts the quoted files in place, and embeds the result as text. */
#include <metal_stdlib>

/* Turning fast-math off is not enough to keep products and sums apart. */
#pragma METAL fp contract(off)
#pragma STDC FP_CONTRACT OFF

/* A warning could push an error out of the message that reaches the caller. */
#pragma clang diagnostic ignored "-Wunused-function"

using namespace metal;

#define TQ_POINTERS_ARE_ADDRESSES /* see format/portable.h */

#include "kernels/append.metal"
#include "kernels/attend.metal"
#include "kernels/codec.metal"
#include "kernels/decode.metal"
#include "kernels/decode_pages.metal"
#include "kernels/dot.metal"
#include "kernels/merge.metal"
#include "kernels/seal.metal"
