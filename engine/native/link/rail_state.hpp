// What is known of one rail of a link. Python judges it, and sets its tier.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace hetccl {

struct RailState {
  // At this tier, a transport's rail is not used, and the streams take over.
  static constexpr uint32_t kExcluded = 2;

  uint32_t tier = 0;  // A rail is used only while none of a lower tier works.
  std::string fault;  // Why it does not work, if it does not.
  uint32_t failures = 0;
  uint32_t corrupted = 0;  // The frames that arrived on it and failed their checksums.
  // The bytes of large messages that were sent for the first time, and sent again.
  uint64_t sent = 0, resent = 0;
  uint64_t eager = 0;  // The bytes of small messages, which the rate does not count.
  uint64_t lost = 0;   // The packets that the current connections have had to retransmit.
  uint64_t packets = 0;
  double rate = 0;  // The bytes per second while the rail had a backlog.
  double busy = 0;  // The seconds for which it had a backlog.

  // The rail with the lowest penalty is the best.
  std::pair<bool, uint32_t> penalty() const { return {!fault.empty(), tier}; }
  // Returns whether the rail changed between working and failed.
  bool set_fault(std::string why) {
    const bool changed = why.empty() != fault.empty();
    if (changed && fault.empty()) ++failures;
    if (changed) fault = std::move(why);
    return changed;
  }
};

}  // namespace hetccl
