/* Lets the headers of this folder compile as C, CUDA, HIP and Metal. Metal wants an address space
 * on every pointer, so their functions take and return plain values. */
#ifndef TQ_FORMAT_PORTABLE_H
#define TQ_FORMAT_PORTABLE_H

#ifndef __METAL_VERSION__
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TQ_SHARED static inline __attribute__((host, device))
#else
#define TQ_SHARED static inline
#endif

#if defined(__cplusplus)
#define TQ_SHARED_CONSTEXPR TQ_SHARED constexpr
#define TQ_STATIC_ASSERT(condition) static_assert(condition, #condition)
#else
#define TQ_SHARED_CONSTEXPR TQ_SHARED
#define TQ_STATIC_ASSERT(condition) _Static_assert(condition, #condition)
#endif

/* Of two integers, or in C++ of any two numbers of one type. An int stays an int. */
#ifdef __cplusplus
template <typename T> TQ_SHARED_CONSTEXPR T tq_min(T a, T b) { return a < b ? a : b; }
template <typename T> TQ_SHARED_CONSTEXPR T tq_max(T a, T b) { return a > b ? a : b; }
#else
TQ_SHARED int tq_min_32(int a, int b) { return a < b ? a : b; }
TQ_SHARED int tq_max_32(int a, int b) { return a > b ? a : b; }
TQ_SHARED int64_t tq_min_64(int64_t a, int64_t b) { return a < b ? a : b; }
TQ_SHARED int64_t tq_max_64(int64_t a, int64_t b) { return a > b ? a : b; }
#define tq_min(a, b) _Generic((a) + (b), int: tq_min_32, default: tq_min_64)(a, b)
#define tq_max(a, b) _Generic((a) + (b), int: tq_max_32, default: tq_max_64)(a, b)
#endif

/* A pointer into back-end memory. Metal's kernels see the same eight bytes as a GPU address. */
#ifdef TQ_POINTERS_ARE_ADDRESSES
#define TQ_POINTER(type) uint64_t
#else
#define TQ_POINTER(type) type * /* NOLINT(bugprone-macro-parentheses) */
#endif

/* In a kernel: an entry of an array in back-end memory, its address, and a pointer to the kernel's
 * arguments. NOLINTBEGIN(bugprone-macro-parentheses) */
#ifdef TQ_POINTERS_ARE_ADDRESSES
#define TQ_ENTRY(type, array, index)                                                               \
    TQ_COPY(type, reinterpret_cast<device const type *>(array)[index])
#define TQ_ADVANCE(type, array, index) ((array) + uint64_t(index) * sizeof(type))
#define TQ_ARGUMENTS(type) constant type *
#else
#define TQ_ENTRY(type, array, index) ((array)[index])
#define TQ_ADVANCE(type, array, index) ((array) + (index))
#define TQ_ARGUMENTS(type) const type *
#endif
/* NOLINTEND(bugprone-macro-parentheses) */

/* A struct from another address space. Only the check of Metal's syntax has to be told. */
#ifndef TQ_COPY
#define TQ_COPY(type, value) (value)
#endif

/* IEEE's operations, which Metal's plain `/` and `sqrt` need not be. */
#ifdef __METAL_VERSION__
TQ_SHARED float tq_divide(float a, float b) { return metal::precise::divide(a, b); }
TQ_SHARED float tq_sqrt(float value) { return metal::precise::sqrt(value); }
#else
TQ_SHARED float tq_divide(float a, float b) { return a / b; }
TQ_SHARED float tq_sqrt(float value) { return sqrtf(value); }
#endif

#endif
