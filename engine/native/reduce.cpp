#include "reduce.hpp"

namespace hetccl {

#ifdef __x86_64__
decltype(reduce) reduce_avx2;
#endif

void reduce(const Reduction& how, void* dst, const void* const* sources, size_t count,
            size_t nbytes) {
#ifdef __x86_64__
  // Every processor with AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2")) return reduce_avx2(how, dst, sources, count, nbytes);
#endif
  reduce_baseline(how, dst, sources, count, nbytes);
}

}  // namespace hetccl
