#include "link/checksum.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HETCCL_CRC_TARGET [[gnu::target("sse4.2")]]
#elif defined(__aarch64__) && defined(__GNUC__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HETCCL_CRC_TARGET [[gnu::target("+crc")]]
#endif

namespace hetccl {
namespace {

// These functions work on the CRC's register, which is the complement of its value.
using Table = std::array<uint32_t, 256>;
constexpr uint32_t kPolynomial = 0x82F63B78;

constexpr Table kByteTable = [] {
  Table table;
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t state = byte;
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? kPolynomial : 0);
    table[byte] = state;
  }
  return table;
}();

constexpr uint32_t add_byte(uint32_t state, uint8_t byte) {
  return (state >> 8) ^ kByteTable[(state ^ byte) & 0xFF];
}

uint32_t add_bytes(uint32_t state, const uint8_t* data, size_t nbytes) {
  for (size_t at = 0; at < nbytes; ++at) state = add_byte(state, data[at]);
  return state;
}

#ifdef HETCCL_CRC_TARGET

// The instruction takes three cycles, but can start in each. So three lanes of this size run at
// once, and their registers are then joined.
constexpr size_t kLaneBytes = 1024;

// Adding a lane of zeros is linear in the register, so it is a table for each of its four bytes.
constexpr std::array<Table, 4> kSkipTables = [] {
  std::array<Table, 4> tables{};
  for (int bit = 0; bit < 32; ++bit) {
    uint32_t state = 1u << bit;
    for (size_t at = 0; at < kLaneBytes; ++at) state = add_byte(state, 0);
    for (uint32_t byte = 0; byte < 256; ++byte) {
      if (byte >> (bit % 8) & 1) tables[bit / 8][byte] ^= state;
    }
  }
  return tables;
}();

uint32_t skip_lane(uint32_t state) {
  return kSkipTables[0][state & 0xFF] ^ kSkipTables[1][state >> 8 & 0xFF] ^
         kSkipTables[2][state >> 16 & 0xFF] ^ kSkipTables[3][state >> 24];
}

HETCCL_CRC_TARGET inline uint64_t add_word(uint64_t state, const uint8_t* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
#ifdef __x86_64__
  return _mm_crc32_u64(state, word);
#else
  return __crc32cd(state, word);
#endif
}

HETCCL_CRC_TARGET uint32_t add_in_hardware(uint32_t state, const uint8_t* data, size_t nbytes) {
  for (; nbytes >= 3 * kLaneBytes; data += 3 * kLaneBytes, nbytes -= 3 * kLaneBytes) {
    uint64_t first = state, second = 0, third = 0;
    for (size_t at = 0; at < kLaneBytes; at += 8) {
      first = add_word(first, data + at);
      second = add_word(second, data + kLaneBytes + at);
      third = add_word(third, data + 2 * kLaneBytes + at);
    }
    state = skip_lane(skip_lane(first) ^ second) ^ third;
  }
  for (; nbytes >= 8; data += 8, nbytes -= 8) state = add_word(state, data);
  return add_bytes(state, data, nbytes);
}

bool has_instruction() {
#ifdef __x86_64__
  return __builtin_cpu_supports("sse4.2");
#else
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#endif
}

#endif

}  // namespace

uint32_t crc32c(const void* data, size_t nbytes, uint32_t crc) {
#ifdef HETCCL_CRC_TARGET
  static const auto add = has_instruction() ? add_in_hardware : add_bytes;
#else
  constexpr auto add = add_bytes;
#endif
  return ~add(~crc, static_cast<const uint8_t*>(data), nbytes);
}

}  // namespace hetccl
