// Messages to and from one other process, for all the groups that the two share.
//
// Control frames and small messages go in order on one socket. A large message waits until its
// receiver has a place for it, and is then striped over the other sockets, each of which takes the
// next piece when it has room. So a socket is always drained, and no message holds up another.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "socket.hpp"

namespace hetccl {

struct Operation;

struct Transfer {
  Key key;
  uint64_t digest, claim;
  char* data;
  size_t nbytes;
  std::shared_ptr<Operation> operation;
  uint32_t step;
};

// What a link reports. It calls nothing itself, so whoever handles these may call it freely.
struct LinkEvent {
  enum { done, disagreed, control } kind;
  Transfer transfer;  // Unless it is a control frame.
  Frame frame;        // Unless it is done.
  std::string payload;
};

class Link {
 public:
  using IsLive = std::function<bool(const Key&)>;  // Frames of other groups are dropped.
  Link(uint64_t node, IsLive is_live) : node_(node), is_live_(std::move(is_live)) {}

  // Whatever is queued before the first socket is attached waits for it.
  Socket& attach(int fd, bool control);

  void send(Transfer transfer);
  void recv(Transfer transfer);
  void post(Frame frame, std::span<const char> payload = {});
  void cancel(uint64_t group);  // Afterwards, none of the group's memory is touched.

  bool pump(Clock::time_point now);  // Moves some bytes. False if there were none to move.
  void flush();                      // Only the control socket.
  bool fell_silent();                // If so, the next pump breaks the link.
  std::deque<LinkEvent>& events() { return events_; }

  uint64_t node() const { return node_; }
  bool connected() const { return control_ != nullptr; }
  bool broken() const { return broken_; }
  bool breaking() const { return breaking_since_.has_value(); }
  bool flushed() const { return outbox_.empty() || !control_; }
  bool delivered() const;
  bool awaited_by(uint64_t group) const;
  bool offers(const Key& key) const { return offers_.contains(key); }

 private:
  struct Outgoing : Transfer {
    size_t queued = 0;
  };
  struct Incoming : Transfer {
    std::vector<bool> arrived;  // By piece. Empty until it is granted.
    size_t missing = 0;
  };
  struct Offer {
    Frame frame;
    std::string payload;
  };
  struct Channel {
    Socket socket;
    Frame in;
    size_t in_done = 0;  // Of header and payload together.
    char* in_place = nullptr;
    std::string in_payload;  // Used unless the payload goes straight to its place.
    Frame out;
    size_t out_left = 0;
    const char* out_data = nullptr;
    std::string out_orphan;  // The rest of a piece whose group failed while it was being sent.
  };

  bool read(Channel& channel);
  void place_payload(Channel& channel);
  void dispatch(Channel& channel);
  void match(std::map<Key, Incoming>::iterator wanted, const Offer& offer);
  void consume(const Frame& frame);
  bool stripe();
  bool write(Channel& channel);
  void sever();

  uint64_t node_;
  IsLive is_live_;
  std::vector<std::unique_ptr<Channel>> channels_;
  Channel* control_ = nullptr;
  std::deque<Channel*> stripes_;
  std::string outbox_;
  std::map<Key, Outgoing> sends_;
  std::deque<Key> granted_;
  std::map<Key, Incoming> recvs_;
  std::map<Key, Offer> offers_;
  size_t credit_ = kEagerCredit, owed_ = 0, unconsumed_ = 0;
  std::deque<LinkEvent> events_;
  std::optional<Clock::time_point> breaking_since_;
  bool broken_ = false, doomed_ = false;
};

}  // namespace hetccl
