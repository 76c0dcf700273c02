// Messages to and from one other process, for all the groups that the two share.
//
// Control frames and small messages go in order on one stream. A large message waits until its
// receiver has a place for it, and is then moved by the link's carrier. So a stream is always
// drained, and no message holds up another.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "carrier.hpp"
#include "channel.hpp"
#include "system.hpp"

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

class Link final : public Carrier::Owner {
 public:
  using IsLive = std::function<bool(const Key&)>;  // Frames of other groups are dropped.
  Link(uint64_t node, IsLive is_live) : node_(node), is_live_(std::move(is_live)) {}

  // Once. Whatever was queued before waits for it. Returns what the engine must watch.
  std::vector<Watched*> connect(std::unique_ptr<Stream> control, std::unique_ptr<Carrier> carrier);

  void send(Transfer transfer);
  void recv(Transfer transfer);
  void post(Frame frame, std::span<const char> payload = {}) override;
  void cancel(uint64_t group);  // Afterwards, none of the group's memory is touched.

  bool pump(Clock::time_point now);  // Moves some bytes. False if there were none to move.
  void flush();                      // Only the control stream.
  bool fell_silent();                // If so, the next pump breaks the link.
  std::deque<LinkEvent>& events() { return events_; }

  uint64_t node() const { return node_; }
  const Carrier* carrier() const { return carrier_.get(); }  // Null unless it is connected.
  bool broken() const { return broken_; }
  const std::string& fault() const { return fault_; }  // Why, unless the peer just went away.
  bool breaking() const { return doomed_ || breaking_since_; }
  bool restless() const { return breaking() || (carrier_ && carrier_->restless()); }
  bool flushed() const { return outbox_.empty() || !control_; }
  bool delivered() const;
  bool awaited_by(uint64_t group) const;
  bool offers(const Key& key) const { return offers_.contains(key); }

 private:
  struct Incoming : Transfer {
    bool matched = false;
  };
  struct Offer {
    Frame frame;
    std::string payload;
  };

  std::optional<Cargo> offered(const Key& key) const override;
  void arrived(const Key& key) override;
  void cut(std::string_view why) override;

  std::optional<char*> admit(const Frame& frame);
  void dispatch(const Frame& frame, std::string payload);
  void match(std::map<Key, Incoming>::iterator wanted, const Offer& offer);
  void consume(const Frame& frame);

  uint64_t node_;
  IsLive is_live_;
  std::optional<Channel> control_;
  std::unique_ptr<Carrier> carrier_;
  std::string outbox_;
  std::map<Key, Transfer> sends_;
  std::map<Key, Incoming> recvs_;
  std::map<Key, Offer> offers_;
  size_t credit_ = kEagerCredit, owed_ = 0, unconsumed_ = 0;
  std::deque<LinkEvent> events_;
  std::optional<Clock::time_point> breaking_since_;
  bool broken_ = false, doomed_ = false;
  std::string fault_;
};

}  // namespace hetccl
