// Delivers a link's frames in order and exactly once, over whichever rail is working.
//
// Each frame has its position among all that its sender has posted, and the number of bytes that
// its sender has received. Frames are kept until the peer has received them, so that any rail can
// take over at any time: it starts from the last position acknowledged, and the receiver drops
// duplicates.
//
// The rails of the link's transport are preferred, and its sockets take over whenever they fail or
// stall.
#pragma once

#include <functional>
#include <map>

#include "link/channel.hpp"
#include "link/meter.hpp"
#include "link/rail_state.hpp"

namespace hetccl {

class Control {
 public:
  using StateOf = std::function<const RailState&(size_t rail)>;
  explicit Control(StateOf state_of) : state_of_(std::move(state_of)) {}
  // Replaces any connection that the rail had. The first one must not be the transport's.
  void connect(size_t rail, std::unique_ptr<Stream> stream, bool on_transport);
  void disconnect();
  void enable_checksums();  // Call this before the first `connect`.

  void post(Frame frame, std::span<const char> payload = {});
  // Keeps off the transport until the peer has received all that has been posted so far.
  void bypass_transport() { bypass_until_ = end(); }
  void flush();
  // Whether the frames up to a position would arrive even if this process exited now.
  bool flushed(uint64_t position) const;
  bool delivered() const;
  size_t rail() const { return current_->rail; }
  uint64_t end() const { return start_ + log_.size(); }  // The position after the last frame.
  uint64_t received() const { return received_; }

  // `admit(frame)` must bound the payload's length, and `take(frame, payload)` gets each new
  // frame. `refuse()` is called for one that is out of place.
  template <class Admit, class Take, class Refuse>
  bool read(Admit admit, Take take, Refuse refuse) {
    auto at_once = [](const Frame&) { return true; };
    auto take_if_new = [&](const Frame& frame, std::string payload, bool) {
      if (frame.position > received_ || frame.received > end()) return refuse();
      if (frame.position == received_) take(record_received(frame), std::move(payload));
    };
    bool moved = false;
    for (auto& [rail, connection] : connections_)
      moved |= connection.channel.read(at_once, admit, take_if_new);
    return moved;
  }

  // Moves off a rail that has stalled, or is no longer the best.
  void choose_rail(Clock::time_point now);
  // Whether `choose_rail` should be called again soon.
  bool needs_stall_check() const { return has_backlog_ && connections_.size() > 1; }

 private:
  struct ControlConnection {
    Channel channel;
    size_t rail;
    bool on_transport;
    // The position of the first frame that this connection has not taken.
    uint64_t next = 0;
    std::string rest;  // The bytes that it has taken and not yet written.
    Meter meter;

    Stream& stream() const { return channel.stream(); }
    bool has_written(uint64_t end) const { return next == end && rest.empty(); }
    size_t write(std::string_view bytes);  // Returns how many the stream took.
    void write_rest() { rest.erase(0, write(rest)); }
  };

  const Frame& record_received(const Frame& frame);
  // Whether a connection of the transport may carry frames now.
  bool is_open(const ControlConnection& connection) const;
  // The connection with the lowest penalty is the best.
  auto penalty(ControlConnection& connection, Clock::time_point now);

  StateOf state_of_;
  std::map<size_t, ControlConnection> connections_;  // The key is the rail.
  ControlConnection* current_ = nullptr;
  std::string log_;
  // These are positions in this end's frames: the start of `log_`, what the peer has received, and
  // what it must have received before the transport is used.
  uint64_t start_ = 0, acknowledged_ = 0, bypass_until_ = 0;
  // These are positions in the peer's frames: what has been received, and what the peer has been
  // told of that.
  uint64_t received_ = 0, reported_ = 0;
  bool has_backlog_ = false, is_bypassing_ = false, checksums_ = false;
};

}  // namespace hetccl
