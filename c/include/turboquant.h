/* turboquant.h: KV caches at 3 or 4 bits a value, and attention straight on the compressed blocks.
 *
 * This is the one header to include. Its parts, in turboquant-c, are the manual. Read core.h, and
 * then the one for what you want to do:
 *
 *   cache.h      tq_cache_*                           let the library hold a sequence's tokens
 *   paged.h      tq_paged_*                           hold a batch's in your own pools of blocks
 *   pages.h      tq_seal_tiled, tq_seal_page          hold them in any other way,
 *   attention.h  tq_attend, tq_merge                  and attend to those
 *   profile.h    tq_profile_*                         measure the bits that a model's heads need
 *   codec.h      tq_quantize, tq_dequantize, tq_dot   compress any vectors
 *   file.h       tq_file_*                            save many caches in one file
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

#define TQ_VERSION_MAJOR 0
#define TQ_VERSION_MINOR 2
#define TQ_VERSION_PATCH 0
#define TQ_ABI_VERSION 2
#define TQ_FORMAT_VERSION 3

#include "turboquant-c/attention.h"
#include "turboquant-c/cache.h"
#include "turboquant-c/codec.h"
#include "turboquant-c/core.h"
#include "turboquant-c/file.h"
#include "turboquant-c/paged.h"
#include "turboquant-c/pages.h"
#include "turboquant-c/profile.h"

#endif
