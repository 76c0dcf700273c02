// Compiled once for each instruction set. Everything here has internal linkage, so that the linker
// cannot hand one host the code that was built for another.
#include <stdexcept>
#include <type_traits>

#include "kernels/formats.hpp"
#include "kernels/reduce.hpp"

namespace hetccl {
namespace {

template <class T>
struct Complex {
  T re, im;
};

template <class T>
T divide(T value, double divisor) {
  if constexpr (std::is_floating_point_v<T>) {
    return value / static_cast<T>(divisor);
  } else if constexpr (std::is_signed_v<T>) {
    return value / static_cast<int64_t>(divisor);
  } else if constexpr (std::is_unsigned_v<T>) {
    return value / static_cast<uint64_t>(divisor);
  } else {
    return {divide(value.re, divisor), divide(value.im, divisor)};
  }
}

struct Task {
  double divisor;
  char* dst;
  const char* const* sources;
  size_t count, nbytes;
};

template <class T, class Combine>
void run_two(const Task& task, Combine combine) {
  const char *a = task.sources[0], *b = task.sources[1];
  char* dst = task.dst;
  const size_t total = task.nbytes / sizeof(T);
#pragma GCC ivdep
#pragma GCC unroll 4
  for (size_t i = 0; i < total; ++i) store<T>(dst, i, combine(load<T>(a, i), load<T>(b, i)));
}

template <class Format, class Combine>
void run(const Task& task, Combine combine) {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  constexpr bool kPlain = std::is_same_v<Stored, Value>;
  const size_t total = task.nbytes / sizeof(Stored);

  size_t done = 0;
  if (task.count == 2 && task.divisor == 1) {
    if constexpr (kPlain) return run_two<Value>(task, combine);
    if constexpr (std::is_same_v<Format, BFloat16>) {
      run_two<uint32_t>(task, [&](auto a, auto b) { return Format::combine_pairs(a, b, combine); });
      done = total / 2 * 2;
    }
  }

  constexpr size_t kBlock = 4096 / sizeof(Value);
  alignas(64) Value sum[kBlock], widened[kBlock];
  for (; done < total; done += kBlock) {
    const size_t n = total - done < kBlock ? total - done : kBlock;
    const size_t at = done * sizeof(Stored);
    Format::widen(sum, task.sources[0] + at, n);
    for (size_t s = 1; s < task.count; ++s) {
      const void* next = task.sources[s] + at;
      if constexpr (!kPlain) {
        Format::widen(widened, next, n);
        next = widened;
      }
      for (size_t i = 0; i < n; ++i) sum[i] = combine(sum[i], load<Value>(next, i));
    }
    if (const double divisor = task.divisor; divisor != 1) {
      for (size_t i = 0; i < n; ++i) sum[i] = divide(sum[i], divisor);
    }
    Format::narrow(task.dst + at, sum, n);
  }
}

[[noreturn]] void refuse() { throw std::invalid_argument("this type lacks this operation"); }

template <class Format>
void run_float(Op op, const Task& task) {
  using T = typename Format::Value;
  switch (op) {
    case Op::sum:
      return run<Format>(task, [](T a, T b) { return a + b; });
    case Op::prod:
      return run<Format>(task, [](T a, T b) { return a * b; });
    case Op::min:
      return run<Format>(task, [](T a, T b) { return (a < b) | (a != a) ? a : b; });
    case Op::max:
      return run<Format>(task, [](T a, T b) { return (a > b) | (a != a) ? a : b; });
    default:
      refuse();
  }
}

template <class T>
void run_integer(Op op, const Task& task) {
  using Wraps = std::common_type_t<unsigned, std::make_unsigned_t<T>>;
  switch (op) {
    case Op::sum:
      return run<Plain<T>>(task, [](T a, T b) -> T { return Wraps(a) + Wraps(b); });
    case Op::prod:
      return run<Plain<T>>(task, [](T a, T b) -> T { return Wraps(a) * Wraps(b); });
    case Op::min:
      return run<Plain<T>>(task, [](T a, T b) -> T { return a < b ? a : b; });
    case Op::max:
      return run<Plain<T>>(task, [](T a, T b) -> T { return a > b ? a : b; });
    case Op::band:
      return run<Plain<T>>(task, [](T a, T b) -> T { return a & b; });
    case Op::bor:
      return run<Plain<T>>(task, [](T a, T b) -> T { return a | b; });
    case Op::bxor:
      return run<Plain<T>>(task, [](T a, T b) -> T { return a ^ b; });
  }
}

template <class T>
void run_complex(Op op, const Task& task) {
  using C = Complex<T>;
  if (op == Op::sum) return run_float<Plain<T>>(op, task);
  if (op != Op::prod) refuse();
  run<Plain<C>>(task,
                [](C a, C b) { return C{a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; });
}

}  // namespace

void HETCCL_KERNELS(const Reduction& how, void* dst, const void* const* sources, size_t count,
                    size_t nbytes) {
  const Task task{how.divisor, static_cast<char*>(dst),
                  reinterpret_cast<const char* const*>(sources), count, nbytes};
  // These are in the order of `Type`.
  constexpr void (*kernels[])(Op, const Task&) = {
      run_integer<int8_t>,   run_integer<uint8_t>,    run_integer<int16_t>,
      run_integer<uint16_t>, run_integer<int32_t>,    run_integer<uint32_t>,
      run_integer<int64_t>,  run_integer<uint64_t>,   run_float<Float16>,
      run_float<BFloat16>,   run_float<Plain<float>>, run_float<Plain<double>>,
      run_complex<float>,    run_complex<double>};
  kernels[static_cast<size_t>(how.type)](how.op, task);
}

}  // namespace hetccl
