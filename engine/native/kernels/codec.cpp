// Compiled once for each instruction set, like kernels.cpp. The compiler vectorises the loops.
#include "kernels/codec.hpp"

#include <stdexcept>

#include "kernels/formats.hpp"

namespace hetccl {
namespace {

constexpr size_t kBlock = Codec::kInt8Block, kEncodedBlock = kBlock + sizeof(float);
constexpr float kLargest = 125.99f, kSmallestScale = 0x1p-126f;
constexpr int32_t kInfinityCode = 127, kNanCode = -128;
constexpr int32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000, kMagnitude = 0x7fffffff;

struct Float64 {
  using Stored = double;
  static void widen(float* out, const void* in, size_t n) {
    for (size_t i = 0; i < n; ++i) out[i] = static_cast<float>(load<double>(in, i));
  }
  static void narrow(void* out, const float* in, size_t n) {
    for (size_t i = 0; i < n; ++i) store<double>(out, i, in[i]);
  }
};

// A number from 0 to below 1, by MurmurHash3's finaliser.
float noise(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return static_cast<float>(static_cast<int32_t>((h ^ h >> 16) >> 8)) * 0x1p-24f;
}

void quantise(char* out, const float* values, uint32_t counter) {
  int32_t largest = 0;  // The bits of floats that are not negative are in the floats' order.
  for (size_t i = 0; i < kBlock; ++i) {
    const int32_t magnitude = to_bits(values[i]) & kMagnitude;
    const int32_t finite = magnitude & -(magnitude < kInfinityBits);
    largest = finite > largest ? finite : largest;
  }
  const float fitting = from_bits(largest) * (1 / kLargest);
  const float scale = fitting > kSmallestScale ? fitting : kSmallestScale, inverse = 1 / scale;
  int8_t codes[kBlock];
  for (size_t i = 0; i < kBlock; ++i) {
    const int32_t bits = to_bits(values[i]), magnitude = bits & kMagnitude;
    const int32_t if_finite = -(magnitude < kInfinityBits);
    // Converting rounds towards zero, so the sum is first made positive.
    const float shifted = from_bits(bits & if_finite) * inverse + noise(counter + i) + 128;
    const int32_t infinity = bits < 0 ? -kInfinityCode : kInfinityCode;
    const int32_t special = magnitude > kInfinityBits ? kNanCode : infinity;
    codes[i] = ((static_cast<int32_t>(shifted) - 128) & if_finite) | (special & ~if_finite);
  }
  std::memcpy(out, codes, kBlock);
  store(out + kBlock, 0, scale);
}

void dequantise(float* values, const char* in) {
  const float scale = load<float>(in + kBlock, 0);
  int8_t codes[kBlock];
  std::memcpy(codes, in, kBlock);
  for (size_t i = 0; i < kBlock; ++i) {
    const int32_t code = codes[i];
    const int32_t if_infinite = -((code == kInfinityCode) | (code == -kInfinityCode));
    const int32_t if_nan = -(code == kNanCode);
    const int32_t finite = to_bits(code * scale) & ~(if_infinite | if_nan);
    const int32_t infinity = (code & ~kMagnitude) | kInfinityBits;
    values[i] = from_bits(finite | (infinity & if_infinite) | (kNanBits & if_nan));
  }
}

struct Task {
  Compression compression;
  bool encodes;
  char* dst;
  const char* src;
  size_t elements;
  uint32_t counter;
};

template <class Format>
void run(const Task& task) {
  const bool is_int8 = task.compression == Compression::int8;
  alignas(64) float values[kBlock];
  for (size_t done = 0; done < task.elements; done += kBlock) {
    const size_t n = task.elements - done < kBlock ? task.elements - done : kBlock;
    const size_t plain = done * sizeof(typename Format::Stored);
    const size_t encoded = is_int8 ? done / kBlock * kEncodedBlock : 2 * done;
    if (task.encodes) {
      Format::widen(values, task.src + plain, n);
      for (size_t i = n; i < kBlock; ++i) values[i] = 0;
      if (is_int8) quantise(task.dst + encoded, values, task.counter + done);
      if (!is_int8) BFloat16::narrow(task.dst + encoded, values, n);
    } else {
      if (is_int8) dequantise(values, task.src + encoded);
      if (!is_int8) BFloat16::widen(values, task.src + encoded, n);
      Format::narrow(task.dst + plain, values, n);
    }
  }
}

}  // namespace

void HETCCL_CODEC(const Codec& codec, bool encodes, void* dst, const void* src, size_t elements,
                  uint64_t seed) {
  seed = (seed ^ seed >> 31) * 0x9e3779b97f4a7c15;
  const auto counter = static_cast<uint32_t>((seed ^ seed >> 29) * 0xbf58476d1ce4e5b9 >> 32);
  const Task task{
      codec.compression, encodes, static_cast<char*>(dst), static_cast<const char*>(src),
      elements,          counter};
  switch (codec.type) {
    case Type::float16:
      return run<Float16>(task);
    case Type::bfloat16:
      return run<BFloat16>(task);
    case Type::float32:
      return run<Plain<float>>(task);
    case Type::float64:
      return run<Float64>(task);
    default:
      throw std::invalid_argument("only floating-point types can be compressed");
  }
}

}  // namespace hetccl
