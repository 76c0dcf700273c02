// CRC-32C, by which a TCP link finds frames that the network has changed. TCP's own checksum is
// weak, and a middlebox may compute it again over bytes that it has damaged.
#pragma once

#include <cstddef>
#include <cstdint>

#include "link/wire.hpp"

namespace hetccl {

// Continues the CRC of earlier bytes, which is 0 for none.
uint32_t crc32c(const void* data, size_t nbytes, uint32_t crc = 0);

inline uint32_t header_crc_of(const Frame& frame) {
  return crc32c(&frame, offsetof(Frame, header_crc));
}

// Fills in a frame's checksums. Nothing in it may change afterwards.
inline void seal(Frame& frame, const char* payload) {
  frame.payload_crc = crc32c(payload, frame.payload);
  frame.header_crc = header_crc_of(frame);
}

}  // namespace hetccl
