// What travels on a link, after the handshake. Little-endian. A change here needs a new protocol
// version in border/handshake.py.
#pragma once

#include <bit>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

namespace hetccl {

static_assert(std::endian::native == std::endian::little);

// Names one message between two ranks.
struct Key {
  uint64_t group;
  uint64_t epoch;
  uint64_t sequence;
  uint64_t tag;

  auto operator<=>(const Key&) const = default;
};

enum class FrameType : uint32_t {
  // These go between links.
  eager,         // A whole small message.
  offer,         // A large message has been sent. Its data follows once it has a grant.
  grant,         // A receive has been posted. It may come before the offer, or after.
  data,          // One piece of a granted or pushed message, on any rail.
  ack,           // All its pieces have arrived. Until now the sender could send any of them again.
  credit,        // `size` more bytes may be sent in eager messages, and `claim` more be pushed.
  device_offer,  // An offer of device memory.
  receipt,       // It only says how much has been received.
  landed,        // The stream with the id `claim` has been read up to `size`.
  note,          // A message for the peer's Python.
  hang_up,       // The sender is breaking the link, and says why.
  push,          // An offer whose data follows at once, without a grant.
  // These go between groups.
  check_report,  // The signatures of a subtree, in a consistency check.
  check_passed,  // All ranks have the same signature.
  // A deadline passed during a check, and whoever knows the missing ranks should name them.
  check_timeout,
  failure,
  goodbye,
  // This goes between RDMA transports.
  renew,  // The sender has new queue pairs.
};

struct Frame {
  FrameType type;
  uint32_t payload;  // The number of bytes that follow.
  Key key;
  uint64_t digest;  // The hash of the collective's signature.
  // The size of the whole message. For `data`, it is the offset of the piece.
  uint64_t size;
  // The size that both ends must state alike. For `data`, it is the id of the stream.
  uint64_t claim;
  // See control.hpp. For `data`, `position` is where the piece ends in its stream, and `received`
  // is how much of the control stream the receiver must have read before it places the piece.
  uint64_t position, received;
  uint32_t payload_crc, header_crc;  // See checksum.hpp. They are 0 on a link that checks none.
};
static_assert(sizeof(Frame) == 88);

constexpr size_t kEagerBytes = 64 << 10;
// A link may leave this many eager bytes unconsumed.
constexpr size_t kEagerCredit = 256 << 10;
constexpr size_t kPieceBytes = 256 << 10;
constexpr size_t kGrainBytes = 32 << 10;  // Pieces on a stream start at multiples of this.
// A link keeps at most this many offers whose receives have not been posted, and as many grants
// whose sends have not.
constexpr size_t kMaxOffers = 1 << 16;
// While this many receives have been granted ahead of their offers, further ones wait for theirs.
constexpr size_t kMaxGrantsAhead = 1 << 12;

constexpr std::string_view kMalformed = "it sent a malformed frame";

template <class T>
std::span<const char> bytes_of(const T* value) {
  return {reinterpret_cast<const char*>(value), value ? sizeof(T) : 0};
}

template <class T>
std::optional<T> parse(std::string_view payload) {
  if (payload.size() != sizeof(T)) return std::nullopt;
  std::optional<T> value(std::in_place);
  std::memcpy(static_cast<void*>(&*value), payload.data(), sizeof(T));
  return value;
}

}  // namespace hetccl
