// Carries messages in pieces over streams, each of which takes as much as it is seen to carry.
//
// A piece is remembered until it is known to have landed, and is sent again on another stream if
// its own ends or stalls. Either copy may land first. A piece is read into its place before its
// checksum is known, so only one stream at a time writes a place, and never once it has arrived.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>

#include "link/channel.hpp"
#include "link/meter.hpp"
#include "link/transport.hpp"

namespace hetccl {

class Stripes {
 public:
  Stripes(Transport::Owner& owner, std::vector<RailState>& rails) : owner_(owner), rails_(rails) {}
  // Replaces any streams that the rail had.
  void connect(size_t rail, std::vector<std::unique_ptr<Stream>> streams);
  void enable_checksums() { checksums_ = true; }  // Call this before the first `connect`.
  void disconnect() { stripes_.clear(); }
  // Forgets the rates that were measured while the rail was failing.
  void reset_meters(size_t rail);

  // Queues a message. The peer places none of it until it has read its control stream up to
  // `offer_end`. Returns false if the message is queued already.
  bool send(const MessageBuffer& buffer, uint64_t offer_end);
  void on_landed(const Frame& frame);

  void expect(const MessageBuffer& buffer);
  // Gives an expected message another place, and copies what has arrived of it.
  void relocate(const Key& key, char* data);
  void discard(const Key& key);  // Drops what is still to come of a message.

  // These two have the same contracts as the methods of `Transport`.
  bool release(const Key& key);
  void cancel(uint64_t group);
  // `control_received` is how much of the peer's control stream has been read.
  bool pump(Clock::time_point now, uint64_t control_received);

  bool needs_stall_check() const;  // Whether to pump it soon, in case a stream has stalled.

 private:
  struct Piece : MessageBuffer {
    size_t offset;
    uint64_t offer_end;
    bool again = false;
  };
  struct InFlightPiece : Piece {
    uint64_t position;  // The position in its stream at which the piece ends.
  };
  struct Incoming : MessageBuffer {
    std::vector<bool> arrived;  // There is one entry for each grain.
    size_t missing;
  };
  struct Stripe {
    Channel channel;
    size_t rail;
    uint64_t id;
    Frame out;
    size_t out_left = 0;
    const char* out_data = nullptr;
    std::string out_orphan;  // The rest of a piece whose message was given up while being sent.
    std::deque<InFlightPiece> in_flight;
    Meter meter;
    bool stalled = false;
    uint64_t requeued = 0;  // The position up to which its pieces may have gone another way.

    Stream& stream() const { return channel.stream(); }
  };

  std::optional<char*> place(const Frame& frame);
  void take(const Frame& frame, const std::string& kept, bool placed);

  void measure(Stripe& stripe, Clock::time_point now);
  void requeue(Stripe& stripe, uint64_t position);
  // The stripe with the lowest penalty is the best.
  auto penalty(const Stripe& stripe) const;
  void distribute(Clock::time_point now);
  void load(Stripe& stripe, size_t nbytes, Clock::time_point now);
  static bool write(Stripe& stripe);
  std::deque<Piece>::iterator first_unsent();  // The end of the pieces to send again.
  template <class Which>
  void forget(Which which, std::deque<Piece>::iterator waiting_end);

  Transport::Owner& owner_;
  std::vector<RailState>& rails_;
  std::list<Stripe> stripes_;  // The one that was loaded last is last.
  uint64_t next_id_ = 0;
  bool checksums_ = false;
  // The pieces to send again come first, and then what is left of each queued message.
  std::deque<Piece> waiting_;
  size_t waiting_bytes_ = 0;
  std::set<Key> unsent_;  // The queued messages of which some bytes have never been sent.
  std::map<Key, Incoming> expected_;
};

}  // namespace hetccl
