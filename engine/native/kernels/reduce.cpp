#include "kernels/reduce.hpp"

#include <cstring>

#include "kernels/codec.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hetccl {

void convert_baseline(const Codec& codec, bool encodes, void* dst, const void* src, size_t elements,
                      uint64_t seed);

#ifdef __x86_64__
decltype(reduce) reduce_avx2;
decltype(convert_baseline) convert_avx2;

template <bool kPastCache>
[[gnu::target("avx2")]] static void copy_avx2(char* dst, const char* src, size_t nbytes) {
  size_t done = -reinterpret_cast<uintptr_t>(dst) % 64;
  std::memcpy(dst, src, done);
  for (; done + 128 <= nbytes; done += 128) {
    __m256i held[4];
    auto* from = reinterpret_cast<const __m256i*>(src + done);
    auto* to = reinterpret_cast<__m256i*>(dst + done);
    for (__m256i& each : held) each = _mm256_loadu_si256(from++);
    for (__m256i& each : held) {
      if constexpr (kPastCache) {
        _mm256_stream_si256(to++, each);
      } else {
        _mm256_store_si256(to++, each);
      }
    }
  }
  if (kPastCache) _mm_sfence();
  std::memcpy(dst + done, src + done, nbytes - done);
}
#endif

void copy_bytes(void* dst, const void* src, size_t nbytes, [[maybe_unused]] bool past_cache) {
#ifdef __x86_64__
  if (nbytes >= 1024 && __builtin_cpu_supports("avx2")) {
    const auto copy = past_cache ? copy_avx2<true> : copy_avx2<false>;
    return copy(static_cast<char*>(dst), static_cast<const char*>(src), nbytes);
  }
#endif
  if (nbytes) std::memcpy(dst, src, nbytes);  // An empty array may have no address.
}

void reduce(const Reduction& how, void* dst, const void* const* sources, size_t count,
            size_t nbytes) {
#ifdef __x86_64__
  // Every processor with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2")) return reduce_avx2(how, dst, sources, count, nbytes);
#endif
  reduce_baseline(how, dst, sources, count, nbytes);
}

static decltype(convert_baseline)* converter() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return convert_avx2;
#endif
  return convert_baseline;
}

void encode(const Codec& codec, void* dst, const void* src, size_t elements, uint64_t seed) {
  converter()(codec, true, dst, src, elements, seed);
}

void decode(const Codec& codec, void* dst, const void* src, size_t elements) {
  converter()(codec, false, dst, src, elements, 0);
}

}  // namespace hetccl
