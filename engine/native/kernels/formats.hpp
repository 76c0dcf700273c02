// How the kernels read and write each floating-point type. Everything here has internal linkage,
// since it is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace hetccl {
namespace {

template <class T>
T load(const void* base, size_t i) {
  T value;
  std::memcpy(&value, static_cast<const char*>(base) + i * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(void* base, size_t i, T value) {
  std::memcpy(static_cast<char*>(base) + i * sizeof(T), &value, sizeof(T));
}

float from_bits(uint32_t bits) { return load<float>(&bits, 0); }
uint32_t to_bits(float value) { return load<uint32_t>(&value, 0); }

// A format says how stored elements become the values that are accumulated, and back.
template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  static void widen(T* out, const void* in, size_t n) { std::memcpy(out, in, n * sizeof(T)); }
  static void narrow(void* out, const T* in, size_t n) { std::memcpy(out, in, n * sizeof(T)); }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Value = float;
  static void widen(float* out, const void* in, size_t n) {
    for (size_t i = 0; i < n; ++i) out[i] = from_bits(uint32_t{load<uint16_t>(in, i)} << 16);
  }
  // Rounds to the nearest even. The result is in the upper 16 bits.
  static uint32_t round(float value) {
    const uint32_t bits = to_bits(value);
    return value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  }
  static void narrow(void* out, const float* in, size_t n) {
    for (size_t i = 0; i < n; ++i) store<uint16_t>(out, i, round(in[i]) >> 16);
  }
  // Combines two elements in each word, which vectors can split and join without a shuffle.
  template <class Combine>
  static uint32_t combine_pairs(uint32_t a, uint32_t b, Combine combine) {
    const uint32_t low = round(combine(from_bits(a << 16), from_bits(b << 16)));
    const uint32_t high = round(combine(from_bits(a & 0xffff0000), from_bits(b & 0xffff0000)));
    return low >> 16 | (high & 0xffff0000);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Value = float;
  static float widen(uint16_t half) {
    uint32_t sign = uint32_t{half & 0x8000u} << 16, rest = uint32_t{half & 0x7fffu} << 13;
    if (rest >= 0x0f800000) return from_bits(sign | rest | 0x7f800000);  // Infinity or NaN.
    if (rest < 0x00800000) return from_bits(sign | to_bits((half & 0x3ff) * 0x1p-24f));
    return from_bits(sign | (rest + 0x38000000));
  }
  static uint16_t narrow(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, rest = to_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000) return sign | 0x7e00 | (rest >> 13 & 0x3ff);
    if (rest >= 0x477ff000) return sign | 0x7c00;
    // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the sum.
    if (rest < 0x38800000) return sign | (to_bits(from_bits(rest) + 0.5f) & 0x7ff);
    return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  }
  static void widen(float* out, const void* in, size_t n) {
    size_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= n; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load<__m128i>(in, i / 8)));
#endif
    for (; i < n; ++i) out[i] = widen(load<uint16_t>(in, i));
  }
  static void narrow(void* out, const float* in, size_t n) {
    size_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= n; i += 8) {
      __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(static_cast<__m128i*>(out) + i / 8, halves);
    }
#endif
    for (; i < n; ++i) store(out, i, narrow(in[i]));
  }
};

}  // namespace
}  // namespace hetccl
