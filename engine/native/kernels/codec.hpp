// The host's kernels that compress. engine/compression.py describes the formats.
#pragma once

#include "kernels/reduce.hpp"

namespace hetccl {

enum class Compression : uint8_t { bf16, int8 };

struct Codec {
  static constexpr size_t kInt8Block = 128;

  Compression compression;
  Type type;  // One of the four floating-point types.

  size_t element_bytes() const { return type == Type::float64 ? 8 : type == Type::float32 ? 4 : 2; }
  size_t block_elements() const { return compression == Compression::int8 ? kInt8Block : 1; }
  size_t encoded_bytes(size_t elements) const {
    if (compression == Compression::bf16) return 2 * elements;
    return (elements + kInt8Block - 1) / kInt8Block * (kInt8Block + sizeof(float));
  }
};

// `seed` decides which way int8 rounds each element. Nothing needs to be aligned.
void encode(const Codec& codec, void* dst, const void* src, size_t elements, uint64_t seed);

// Gives the same bits on every host, and as the array libraries do on devices.
void decode(const Codec& codec, void* dst, const void* src, size_t elements);

}  // namespace hetccl
