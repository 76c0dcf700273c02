// The host's steps of a schedule, in the form that the engine runs. Built once, run many times.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "executor/failure.hpp"
#include "kernels/codec.hpp"
#include "kernels/reduce.hpp"
#include "system.hpp"

namespace hetccl {

enum Space : uint8_t { kInput, kOutput, kScratch, kStaging };
using Bases = std::array<char*, 4>;

struct Region {
  Space space;
  size_t offset, nbytes;

  char* in(const Bases& bases) const { return bases[space] + offset; }
  bool outgrows_cache() const { return nbytes >= 8 << 20; }
};

struct Message {
  bool sends;
  uint32_t peer, tag;
  Region region;
  uint64_t claim;
};

// Reduces the sources into `dst`. With one source and no divisor, it is a copy.
struct Combine {
  Region dst;
  std::vector<Region> sources;
  Reduction how;
};

// Compresses `plain` into `encoded`, or the reverse.
struct Convert {
  bool encodes;
  Region plain, encoded;
  Codec codec;
};

// A collective over a shared-memory segment. See `ShmSegment`.
struct ShmCollective {
  struct Cell {
    uint32_t member, lane;
  };
  struct Take {
    Region dst;
    std::vector<std::variant<Cell, Region>> sources;
  };
  struct Phase {
    // Each pair is a lane and the region to put in it.
    std::vector<std::pair<uint32_t, Region>> puts;
    std::vector<Take> takes;
    Reduction how;
  };
  bool pairwise;  // Whether a slot has a lane for each member, or is one lane for all.
  std::vector<Phase> phases;
};

// Waits until every rank has reached this round with the same signature.
struct ConsistencyCheck {
  uint32_t round;
};

// Waits until the stream has written this flag value.
struct AwaitDevice {
  uint64_t value;
};

// Writes the flag value that the stream waits for.
struct ReleaseDevice {
  uint64_t value;
};

// Waits until some rank offers its next message with the envelope's tag. Writes that rank, as 32
// bits.
struct SenderProbe {
  Region sender;
};

using Action = std::variant<Message, Combine, Convert, ShmCollective, ConsistencyCheck, AwaitDevice,
                            ReleaseDevice, SenderProbe>;

// For each step, the time at which it had nothing left to wait for.
using Timeline = std::vector<Clock::time_point>;

struct Program {
  struct Step {
    Action action;
    uint32_t waits = 0;
    std::vector<uint32_t> followers;
  };

  Program(std::string_view text, size_t scratch) : signature(text), scratch_bytes(scratch) {
    for (unsigned char c : text) digest = (digest ^ c) * 0x100000001b3;  // FNV-1a.
  }

  uint32_t add(Action action, const std::vector<uint32_t>& after) {
    for (uint32_t earlier : after) steps.at(earlier).followers.push_back(steps.size());
    steps.push_back({std::move(action), static_cast<uint32_t>(after.size())});
    return steps.size() - 1;
  }

  Signature signature;
  uint64_t digest = 0xcbf29ce484222325;
  size_t scratch_bytes;
  std::vector<Step> steps;
  // A run adds `nbytes` to the flight recorder's counters of this kind.
  uint8_t kind = 0;
  uint64_t nbytes = 0;
  std::shared_ptr<Timeline> timeline;  // The timeline of the last run, if one is kept.
};

// Like `reduce`, but any type can be copied.
inline void combine(const Reduction& how, char* dst, std::span<const void*> sources, size_t n,
                    bool past_cache) {
  if (sources.size() == 1 && how.divisor == 1) {
    copy_bytes(dst, sources[0], n, past_cache);
  } else {
    reduce(how, dst, sources.data(), sources.size(), n);
  }
}

}  // namespace hetccl
