// Messages to and from one other process, for all the groups that the two share.
//
// Control frames and small messages go in order. A large message is offered when its send is
// posted, and granted when its receive is, in either order. Both frames state its size and
// signature. The data leaves once the sender has a grant that agrees, and the receive ends once it
// has the data and an offer that agrees. The link's transport moves the data, or its stripes do
// while it has no transport that works. So a stream is always drained, and no message holds up
// another.
//
// On a long link even a grant comes late. So a receiver may give credit for messages to be
// *pushed* without one, and keeps any that come before their receives.
//
// A link outlives its rails. It breaks when the peer has gone, or when Python gives up on it.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "link/control.hpp"
#include "link/rail_set.hpp"
#include "link/stripes.hpp"
#include "link/transport.hpp"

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

// An event that a link reports. The link makes no callbacks, so the handler may call it freely.
struct LinkEvent {
  enum { done, disagreed, control } kind;
  Transfer transfer;  // This is set unless the kind is `control`.
  Frame frame;        // This is set unless the kind is `done`.
  std::string payload;
};

class Link final : public Transport::Owner {
 public:
  using IsLive = std::function<bool(const Key&)>;  // Frames of other groups are dropped.
  Link(uint64_t process_id, IsLive is_live)
      : process_id_(process_id), is_live_(std::move(is_live)) {}

  // Call this once. Whatever was queued earlier waits for it. The transport may be null.
  // Both ends must agree on whether the frames on its streams have `checksums`.
  void connect(std::vector<RailStreams> rails, std::unique_ptr<Transport> transport,
               bool checksums);
  // The result is valid until the link is next connected or reconnected.
  std::vector<Watched*> watched() const;

  // The transport's rails are numbered first.
  std::vector<RailState> rails();
  // Replaces a rail's streams, or adds the rail if it is one past the last.
  void reconnect(size_t rail, RailStreams streams);
  void set_tier(size_t rail, uint32_t tier);
  // This applies only to the transport's rails.
  void set_fault(size_t rail, const std::string& why);
  // Whether a message needs the transport, and the transport has no working rail.
  bool needs_failed_transport() const;
  void cut(std::string_view why) override;

  // Lets the peer push this many more bytes. The link must have no transport.
  void add_push_credit(size_t nbytes);

  void send(Transfer transfer);
  void recv(Transfer transfer);
  void post(Frame frame, std::span<const char> payload = {}) override;
  void cancel(uint64_t group);  // Afterwards, none of the group's memory is touched.

  // Moves some bytes. Returns false if there were none to move.
  bool pump(Clock::time_point now);
  void flush();  // Flushes only the control stream.
  // Looks for rails that have gone silent. Returns true if a rail changed, and the link must then
  // be pumped.
  bool check_liveness();
  std::deque<LinkEvent>& events() { return events_; }
  std::vector<std::string>& notes() { return notes_; }  // An empty one says that a rail changed.

  uint64_t process_id() const { return process_id_; }
  bool attached() const { return attached_; }
  bool direct() const { return transport_is_usable() && transport_->direct(); }
  bool broken() const { return broken_; }
  // Why the link broke. This is empty if the peer just went away.
  const std::string& fault() const { return fault_; }
  bool breaking() const { return is_cut_ || breaking_since_; }
  // Whether to pump the link in every turn, even without an event.
  bool needs_polling() const { return breaking() || (transport_ && transport_->needs_polling()); }
  bool needs_stall_check() const {
    return attached_ && (control_.needs_stall_check() || stripes_.needs_stall_check());
  }
  uint64_t posted() const { return control_.end(); }  // The position after the last frame.
  // Whether the frames up to a position would arrive even if this process exited now.
  bool flushed(uint64_t position) const { return control_.flushed(position); }
  bool delivered() const { return breaking() || control_.delivered(); }
  bool awaited_by(uint64_t group) const;
  bool offers(const Key& key) const { return offers_.contains(key); }

 private:
  struct Outgoing : Transfer {
    bool pushed = false;
  };
  struct Incoming : Transfer {
    bool granted_ahead = false, matched = false, disagreed = false, arrived = false;
  };
  struct Offer {
    Frame frame;
    std::string payload;
    // The data of a pushed message lands here, until its receive is posted.
    std::unique_ptr<char[]> early;
    bool arrived = false;
  };
  struct Grant {
    Frame frame;
    std::string payload;
  };
  using Receives = std::map<Key, Incoming>;

  void grant(const Key& key, std::span<const char> payload = {}) override;
  std::optional<MessageBuffer> offered(const Key& key) const override;
  void arrived(const Key& key) override;
  void rails_changed() override;

  size_t eager_bytes() const { return transport_ ? transport_->eager_bytes() : kEagerBytes; }
  size_t transport_rails() const { return transport_ ? transport_->rails() : 0; }
  // Whether the transport has a working rail that is not excluded.
  bool transport_is_usable() const;
  RailState& rail_state(size_t rail);
  void disconnect();
  bool pump_transport(Clock::time_point now);
  std::optional<char*> admit(const Frame& frame);
  void dispatch(const Frame& frame, std::string payload);

  // These are in link_messages.cpp.
  MessageBuffer buffer_of(const Transfer& transfer) const;
  void on_grant(const Frame& frame, std::string payload);
  void on_ack(const Key& key);
  void on_offer(const Frame& frame, std::string payload);
  void grant_ahead(Incoming& incoming);
  void match(Receives::iterator wanted, const Offer& offer);
  void await_data(const Incoming& incoming, const Offer& offer);
  void complete(Receives::iterator wanted);
  void consume(const Frame& frame);

  uint64_t process_id_;
  IsLive is_live_;
  RailSet rail_set_;
  Control control_{[this](size_t rail) -> const RailState& { return rail_state(rail); }};
  Stripes stripes_{*this, rail_set_.rails()};
  std::unique_ptr<Transport> transport_;
  Clock::time_point last_rail_choice_;
  std::map<Key, Outgoing> sends_;
  Receives recvs_;
  std::map<Key, Offer> offers_;  // These wait for their receives.
  std::map<Key, Grant> grants_;  // These wait for their sends.
  size_t grants_ahead_ = 0;      // The receives that were granted ahead, and have no offer yet.
  size_t credit_ = kEagerCredit, owed_ = 0, unconsumed_ = 0;
  // The bytes that this end may push, and that the peer may.
  size_t push_credit_ = 0, peer_push_credit_ = 0;
  std::deque<LinkEvent> events_;
  std::vector<std::string> notes_;
  std::optional<Clock::time_point> breaking_since_;
  bool attached_ = false, broken_ = false, is_cut_ = false;
  std::string fault_;
};

}  // namespace hetccl
