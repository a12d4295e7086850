// Inline PTX: ordered memory accesses, chained launches, the clock, and number conversions.
#pragma once

#include <stdint.h>

#define EPM_INLINE __device__ __forceinline__

namespace epm {

constexpr uint32_t kAllLanes = 0xffffffffu;

template <typename T>
EPM_INLINE T* at(uint64_t address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <typename T>
EPM_INLINE T load_fresh(const T* p) {
  return *static_cast<const volatile T*>(p);
}

template <typename T>
EPM_INLINE void store_now(T* p, T value) {
  *static_cast<volatile T*>(p) = value;
}

// Reads 16 bytes that this multiprocessor will not need again.
EPM_INLINE void load_once(uint64_t address, uint32_t (&word)[4]) {
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "l"(address));
}

EPM_INLINE uint64_t load_acquire(uint64_t address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

EPM_INLINE void store_release(uint64_t address, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Increments a counter, which wraps to 0 after most, and returns what it held. It releases and acquires.
EPM_INLINE uint32_t count_arrival(uint64_t address, uint32_t most) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(address), "r"(most)
               : "memory");
  return old;
}

// With programmatic dependent launch a kernel starts before the one ahead of it on the stream has ended.
// Every kernel calls this first, before it touches memory.
EPM_INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel takes up multiprocessors from here on, so a kernel that waits for peers calls this
// afterwards.
EPM_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

EPM_INLINE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
EPM_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

EPM_INLINE uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// Widens the two 16-bit values of a word, F16 if kF16 and else BF16.
template <bool kF16>
EPM_INLINE float2 widen(uint32_t pair) {
  if (!kF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  float2 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide.x) : "h"(static_cast<uint16_t>(pair)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide.y) : "h"(static_cast<uint16_t>(pair >> 16)));
  return wide;
}

template <bool kF16>
EPM_INLINE uint32_t narrow(float2 wide) {
  uint32_t pair;
  if (kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.y), "f"(wide.x));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.y), "f"(wide.x));
  }
  return pair;
}

#if __CUDA_ARCH__ >= 890
EPM_INLINE uint32_t to_e4m3_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Widens the two codes in the low half of a word, exactly.
EPM_INLINE float2 from_e4m3_pair(uint32_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
  return widen<true>(pair);
}
#else
// For finite values only.
EPM_INLINE uint32_t to_e4m3(float value) {
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
  const float size = fminf(fabsf(value), 448.0f);
  // Beside 2^14 a float's last bit is worth 2^-9, the step of the subnormal codes.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 0xf);
  const uint32_t bits = __float_as_uint(size);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}

EPM_INLINE uint32_t to_e4m3_pair(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }

// A code's bits are those of an F16 that is 256 times smaller. The NaN code gives 480, but its scale is
// infinite.
EPM_INLINE float2 from_e4m3_pair(uint32_t codes) {
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const float2 small = widen<true>((spread & 0x80008000) | (spread & 0x7f007f00) >> 1);
  return {__fmul_rn(small.x, 256.0f), __fmul_rn(small.y, 256.0f)};
}
#endif

}  // namespace epm
