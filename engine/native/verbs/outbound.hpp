// The sending half of an RDMA link: writes granted spans in pieces, each on the least busy rail.
#pragma once

#include "carrier.hpp"
#include "rail.hpp"

namespace hetccl::verbs {

class Outbound {
 public:
  Outbound(Rails& rails, Blocks& blocks) : rails_(rails), blocks_(blocks), flights_(rails.size()) {}

  bool accept(const Cargo& cargo, const Grant& grant);  // False if the grant is malformed.
  bool write();                                         // False if nothing could be written.
  void on_completion(size_t rail) { flights_[rail].pop_front(); }
  bool release(const Key& key);

  bool exposes(uint64_t group) const;  // Whether a NIC may be reading its memory.
  void restart();                      // The queue pairs are gone, and their grants with them.
  void forget(uint64_t group);         // Only once it is not exposed.
  bool idle() const;

 private:
  struct Span {
    Key key;
    const char* data;
    Grant grant;
    uint32_t written = 0;
  };
  struct Flight {
    std::optional<Key> reads;  // Until the peer has all of that message.
    Blocks::Block block;
  };

  size_t least_busy();

  Rails& rails_;
  Blocks& blocks_;
  std::deque<Span> granted_;
  std::deque<std::deque<Flight>> flights_;  // By rail.
  size_t next_rail_ = 0;
};

}  // namespace hetccl::verbs
