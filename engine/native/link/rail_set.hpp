// The streams of a link, by rail: tells a rail that has failed from a peer that has gone.
//
// A process that ends closes its connections in good order, unless they hold bytes that it has not
// read. So a link over TCP has lifelines, which never hold any. A connection that is replaced is
// reset instead, and a reset or silence is only ever held against the rail.
#pragma once

#include <memory>
#include <vector>

#include "link/rail_state.hpp"
#include "streams/stream.hpp"

namespace hetccl {

struct RailStreams {
  std::unique_ptr<Stream> control, lifeline;  // The lifeline may be null.
  std::vector<std::unique_ptr<Stream>> stripes;
};

class RailSet {
 public:
  // Keeps the lifeline, and watches the rest, which must live until the rail is connected again.
  void connect(size_t rail, RailStreams& streams);
  void disconnect() { connections_.clear(); }

  bool check(bool with_liveness);  // Returns whether a rail has failed, or works again.
  bool peer_has_gone() const { return peer_has_gone_; }
  // Has the failed rails' connections end in a reset. A path that still works one way would
  // otherwise carry a lifeline's orderly end, which the peer takes for this process's death.
  void abandon_failed();
  bool all_ended() const;

  std::vector<RailState>& rails() { return rails_; }
  std::vector<Watched*> watched() const;

 private:
  struct Connections {
    std::unique_ptr<Stream> lifeline;
    std::vector<Stream*> streams;
    uint32_t corrupted = 0;  // How many of them have been counted in the rail's state.
  };

  std::vector<RailState> rails_;
  std::vector<Connections> connections_;
  bool peer_has_gone_ = false;
};

}  // namespace hetccl
