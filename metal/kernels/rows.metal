/* Reaching device memory: addresses, float rows and the fault word. */
#include "arguments.h"
#include "format/balance.h"
#include "format/codes.h"
#include "format/faults.h"
#include "format/guard.h"
#include "format/pages.h"
#include "format/visibility.h"

/* An array stays in registers only if every loop over it is unrolled. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ALWAYS_INLINE inline __attribute__((always_inline))

template <class T> inline device T *at(uint64_t address) {
    return reinterpret_cast<device T *>(address);
}

inline uint64_t row_address(constant tq_kernel_rows &rows, int64_t head, int64_t row) {
    return rows.data + uint64_t(head * rows.head_stride + row * rows.row_stride);
}

/* Keeps the first fault. Not every GPU has 64-bit atomics, so the upper half claims the word. */
inline void report(uint64_t word, int kind, int64_t head, int64_t row) {
    const tq_fault fault = tq_make_fault(kind, head, row);
    device atomic_uint *halves = at<atomic_uint>(word);
    uint found = 0;
    while (found == 0) {
        if (atomic_compare_exchange_weak_explicit(halves + 1, &found, uint(fault >> 32),
                                                  memory_order_relaxed, memory_order_relaxed)) {
            atomic_store_explicit(halves, uint(fault), memory_order_relaxed);
            return;
        }
    }
}

inline int fault_of(int side, bool is_finite) {
    if (side == TQ_KEYS) return is_finite ? TQ_FAULT_KEY_RANGE : TQ_FAULT_KEY;
    return is_finite ? TQ_FAULT_VALUE_RANGE : TQ_FAULT_VALUE;
}

inline float peak_of(float4 a) { return fmax(fmax(a[0], a[1]), fmax(a[2], a[3])); }
inline float sum_of(float4 a) { return (a[0] + a[1]) + (a[2] + a[3]); }

inline float add_dot(float sum, float4 a, float4 b) {
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sum))));
}

inline uint largest_magnitude(float4 quartet) {
    return max(max(tq_magnitude(quartet[0]), tq_magnitude(quartet[1])),
               max(tq_magnitude(quartet[2]), tq_magnitude(quartet[3])));
}

inline bool all_finite(float4 quartet) { return largest_magnitude(quartet) < TQ_INFINITY_BITS; }

inline float4 flush(float4 quartet) {
    return float4{tq_flush(quartet[0]), tq_flush(quartet[1]), tq_flush(quartet[2]),
                  tq_flush(quartet[3])};
}

inline float4 saturate_to(int format, float4 quartet) {
    const float largest = tq_largest_value(format);
    for (int i = 0; i < TQ_MTL_QUARTET; i++) quartet[i] = tq_saturate(quartet[i], largest);
    return quartet;
}

inline float load_value(uint64_t row, int format, int index) {
    if (format == TQ_F32) return at<const float>(row)[index];
    if (format == TQ_F16) return float(at<const half>(row)[index]);
    return tq_from_bf16(at<const ushort>(row)[index]);
}

/* The four values from `first` on, which is a multiple of four. Those past the row are zero. */
inline float4 load_quartet(uint64_t row, int format, int first, int dim) {
    if (first + TQ_MTL_QUARTET > dim) {
        float4 quartet = float4(0.0f);
        for (int i = 0; first + i < dim; i++) quartet[i] = load_value(row, format, first + i);
        return quartet;
    }
    const int index = first / TQ_MTL_QUARTET;
    if (format == TQ_F32) return float4(at<const packed_float4>(row)[index]);
    if (format == TQ_F16) return float4(half4(at<const packed_half4>(row)[index]));
    const ushort4 bits = ushort4(at<const packed_ushort4>(row)[index]);
    return float4{tq_from_bf16(bits[0]), tq_from_bf16(bits[1]), tq_from_bf16(bits[2]),
                  tq_from_bf16(bits[3])};
}

/* The format has to hold the value. */
inline void store_value(uint64_t row, int format, int index, float value) {
    if (format == TQ_F32) {
        at<float>(row)[index] = value;
    } else {
        at<ushort>(row)[index] = format == TQ_F16 ? tq_to_f16(value) : tq_to_bf16(value);
    }
}

inline void store_quartet(uint64_t row, int format, int first, int dim, float4 quartet) {
    if (format == TQ_F32 && first + TQ_MTL_QUARTET <= dim) {
        at<packed_float4>(row)[first / TQ_MTL_QUARTET] = packed_float4(quartet);
        return;
    }
    for (int i = 0; i < TQ_MTL_QUARTET && first + i < dim; i++) {
        store_value(row, format, first + i, quartet[i]);
    }
}
