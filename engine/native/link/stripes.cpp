#include "link/stripes.hpp"

#include <algorithm>

namespace hetccl {
namespace {

// The receiver reports its progress on a stream after every so many bytes.
constexpr uint64_t kReceiptBytes = 4 << 20;
// A piece should take about this long, so a slow stream takes smaller pieces.
constexpr double kPieceSeconds = 2e-3;
constexpr auto kReadingGap = 200us;

size_t grains(size_t nbytes) { return (nbytes + kGrainBytes - 1) / kGrainBytes; }

bool fits(const Frame& piece, size_t message_bytes) {
  const size_t offset = piece.size;
  return offset % kGrainBytes == 0 && offset < message_bytes &&
         piece.payload == std::min(grains(piece.payload) * kGrainBytes, message_bytes - offset);
}

// Returns a test for the pieces that share some bytes with this one.
auto overlapping(const Frame& piece) {
  return [&piece](const Frame& other) {
    return other.key == piece.key && other.size < piece.size + piece.payload &&
           piece.size < other.size + other.payload;
  };
}

}  // namespace

void Stripes::connect(size_t rail, std::vector<std::unique_ptr<Stream>> streams) {
  stripes_.remove_if([&](Stripe& stripe) {
    if (stripe.rail == rail) requeue(stripe, 0);
    return stripe.rail == rail;
  });
  for (auto& stream : streams)
    stripes_.push_back({Channel(std::move(stream), checksums_), rail, next_id_++});
}

void Stripes::reset_meters(size_t rail) {
  for (Stripe& stripe : stripes_) {
    if (stripe.rail != rail || !stripe.in_flight.empty()) continue;
    stripe.meter.clear();
    stripe.meter.forget();
    stripe.stalled = false;
  }
}

void Stripes::expect(const MessageBuffer& buffer) {
  const size_t count = grains(buffer.nbytes);
  expected_.emplace(buffer.key, Incoming{buffer, std::vector<bool>(count), count});
}

void Stripes::relocate(const Key& key, char* data) {
  Incoming& incoming = expected_.at(key);
  for (size_t grain = 0; grain < incoming.arrived.size(); ++grain) {
    if (!incoming.arrived[grain]) continue;
    const size_t offset = grain * kGrainBytes;
    std::memcpy(data + offset, incoming.data + offset,
                std::min(kGrainBytes, incoming.nbytes - offset));
  }
  for (Stripe& stripe : stripes_) stripe.channel.relocate(key, data);
  incoming.data = data;
}

void Stripes::discard(const Key& key) {
  expected_.erase(key);
  for (Stripe& stripe : stripes_) {
    stripe.channel.divert([&](const Frame& piece) { return piece.key == key; });
  }
}

bool Stripes::send(const MessageBuffer& buffer, uint64_t offer_end) {
  const bool is_queued =
      unsent_.contains(buffer.key) ||
      std::ranges::count(waiting_.begin(), first_unsent(), buffer.key, &Piece::key);
  if (is_queued) return false;
  unsent_.insert(buffer.key);
  waiting_bytes_ += buffer.nbytes;
  waiting_.push_back({buffer, 0, offer_end});
  return true;
}

void Stripes::on_landed(const Frame& frame) {
  for (Stripe& stripe : stripes_) {
    if (stripe.id != frame.claim) continue;
    std::erase_if(stripe.in_flight, [&](auto& piece) { return piece.position <= frame.size; });
  }
}

std::deque<Stripes::Piece>::iterator Stripes::first_unsent() {
  return std::ranges::find(waiting_, false, &Piece::again);
}

// Drops the chosen messages' pieces: those in flight, and those that wait before `waiting_end`.
// A stream has to finish the piece that it has begun, so it does that from a copy.
template <class Which>
void Stripes::forget(Which which, std::deque<Piece>::iterator waiting_end) {
  auto is_chosen = [&](const Piece& piece) { return which(piece.key); };
  for (auto piece = waiting_.begin(); piece != waiting_end; ++piece) {
    if (is_chosen(*piece)) waiting_bytes_ -= piece->nbytes;
  }
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_end, is_chosen), waiting_end);
  for (Stripe& stripe : stripes_) {
    std::erase_if(stripe.in_flight, is_chosen);
    if (stripe.out_left && stripe.out_orphan.empty() && which(stripe.out.key)) {
      stripe.out_orphan.assign(stripe.out_data, stripe.out.payload);
      stripe.out_data = stripe.out_orphan.data();
    }
  }
}

bool Stripes::release(const Key& key) {
  if (unsent_.contains(key)) return false;
  forget([&](const Key& other) { return other == key; }, first_unsent());
  return true;
}

void Stripes::cancel(uint64_t group) {
  auto of_group = [&](const Key& key) { return key.group == group; };
  forget(of_group, waiting_.end());
  std::erase_if(unsent_, of_group);
  std::erase_if(expected_, [&](const auto& entry) { return of_group(entry.first); });
  for (Stripe& stripe : stripes_)
    stripe.channel.divert([&](const Frame& piece) { return of_group(piece.key); });
}

bool Stripes::pump(Clock::time_point now, uint64_t control_received) {
  bool moved = false;
  for (Stripe& stripe : stripes_) {
    moved |=
        stripe.channel.read([&](const Frame& frame) { return frame.received <= control_received; },
                            [&](const Frame& frame) { return place(frame); },
                            [&](const Frame& frame, const std::string& kept, bool placed) {
                              take(frame, kept, placed);
                            });
    measure(stripe, now);
  }
  if (!waiting_.empty() || needs_stall_check()) distribute(now);
  for (Stripe& stripe : stripes_) moved |= write(stripe);
  return moved;
}

bool Stripes::needs_stall_check() const {
  auto is_busy = [](const Stripe& stripe) { return !stripe.in_flight.empty(); };
  return rails_.size() > 1 && (!waiting_.empty() || std::ranges::any_of(stripes_, is_busy));
}

std::optional<char*> Stripes::place(const Frame& frame) {
  if (frame.type == FrameType::data && frame.payload && frame.payload <= kPieceBytes) {
    const auto wanted = expected_.find(frame.key);
    if (wanted == expected_.end()) return nullptr;
    const Incoming& incoming = wanted->second;
    if (fits(frame, incoming.nbytes)) {
      const auto first = incoming.arrived.begin() + frame.size / kGrainBytes;
      const bool is_taken = std::count(first, first + grains(frame.payload), true) ||
                            std::ranges::any_of(stripes_, [&](const Stripe& stripe) {
                              return stripe.channel.is_placing(overlapping(frame));
                            });
      return is_taken ? nullptr : incoming.data + frame.size;
    }
  }
  owner_.cut(kMalformed);
  return std::nullopt;
}

void Stripes::take(const Frame& frame, const std::string& kept, bool placed) {
  if (frame.position % kReceiptBytes < sizeof frame + frame.payload) {
    owner_.post({.type = FrameType::landed, .size = frame.position, .claim = frame.claim});
  }
  const auto wanted = expected_.find(frame.key);
  if (wanted == expected_.end()) return;
  Incoming& incoming = wanted->second;
  if (!placed) {
    if (!fits(frame, incoming.nbytes)) return owner_.cut(kMalformed);
    for (Stripe& stripe : stripes_) stripe.channel.divert(overlapping(frame));
    std::memcpy(incoming.data + frame.size, kept.data(), frame.payload);
  }
  const auto first = incoming.arrived.begin() + frame.size / kGrainBytes;
  const auto last = first + grains(frame.payload);
  incoming.missing -= std::count(first, last, false);
  std::fill(first, last, true);
  if (incoming.missing) return;
  discard(frame.key);
  owner_.arrived(frame.key);
}

// What the peer's kernel has acknowledged tells the rail's speed, however late the peer itself is.
void Stripes::measure(Stripe& stripe, Clock::time_point now) {
  Meter& meter = stripe.meter;
  if (stripe.stream().ended()) {
    stripe.out_left = 0;
    return requeue(stripe, 0);  // Even what that kernel had may be lost.
  }
  const bool is_due = now > meter.last_read() + kReadingGap || stripe.in_flight.empty();
  if (!meter.backlog() || !is_due) return;
  RailState& rail = rails_[stripe.rail];
  const double rate = meter.rate();
  const double busy = meter.busy();
  const bool is_over = stripe.in_flight.empty() && meter.arrived() >= stripe.requeued;
  const size_t left = stripe.out_left + (is_over ? 0 : stripe.stream().undelivered());
  meter.read(meter.queued() - std::min(left, meter.queued()), now);
  auto on_rail = [&](const Stripe& other) { return other.rail == stripe.rail; };
  rail.busy += (meter.busy() - busy) / std::ranges::count_if(stripes_, on_rail);
  if (meter.rate() != rate) {
    rail.rate = 0;
    for (const Stripe& other : stripes_) {
      if (on_rail(other)) rail.rate += other.meter.rate();
    }
  }
  stripe.stalled = rails_.size() > 1 && meter.backlog() &&
                   stripe.stream().stalled(meter.time_without_progress(now));
}

// Puts back the stripe's pieces that end past a position, for other streams to take.
void Stripes::requeue(Stripe& stripe, uint64_t position) {
  stripe.requeued = stripe.meter.queued();
  for (auto& in_flight = stripe.in_flight;
       !in_flight.empty() && in_flight.back().position > position; in_flight.pop_back()) {
    waiting_.push_front(in_flight.back());
    waiting_.front().again = true;
    waiting_bytes_ += waiting_.front().nbytes;
  }
}

auto Stripes::penalty(const Stripe& stripe) const {
  return std::tuple(stripe.stream().ended(), rails_[stripe.rail].penalty(), stripe.stalled);
}

void Stripes::distribute(Clock::time_point now) {
  const auto best = penalty(
      *std::ranges::min_element(stripes_, {}, [&](const Stripe& each) { return penalty(each); }));
  std::vector<std::list<Stripe>::iterator> usable;
  std::vector<std::reference_wrapper<const Meter>> meters;
  for (auto stripe = stripes_.begin(); stripe != stripes_.end(); ++stripe) {
    if (penalty(*stripe) == best && !stripe->stream().ended()) {
      usable.push_back(stripe);
      meters.push_back(stripe->meter);
    } else if (stripe->stalled) {
      requeue(*stripe, stripe->meter.arrived());
    }
  }
  for (const auto& stripe : usable) {
    if (waiting_.empty() || stripe->out_left || !stripe->stream().writable()) continue;
    size_t nbytes = std::min(kPieceBytes, waiting_.front().nbytes);
    if (rails_.size() > 1) {
      const double rate = stripe->meter.rate();
      const double fitting = rate ? std::min<double>(rate * kPieceSeconds, nbytes) : nbytes;
      nbytes = std::min(nbytes, grains(fitting + 1) * kGrainBytes);
      if (!should_take(stripe->meter, meters, nbytes, waiting_bytes_, now)) continue;
    }
    load(*stripe, nbytes, now);
    // Moving it to the back spreads short messages over the streams too.
    stripes_.splice(stripes_.end(), stripes_, stripe);
  }
}

void Stripes::load(Stripe& stripe, size_t nbytes, Clock::time_point now) {
  Piece& rest = waiting_.front();
  stripe.out_data = rest.data;
  stripe.out_left = sizeof(Frame) + nbytes;
  stripe.out_orphan.clear();
  stripe.meter.queue(stripe.out_left, now);
  const uint64_t position = stripe.meter.queued();
  stripe.out = {.type = FrameType::data,
                .payload = static_cast<uint32_t>(nbytes),
                .key = rest.key,
                .size = rest.offset,
                .claim = stripe.id,
                .position = position,
                .received = rest.offer_end};
  if (checksums_) seal(stripe.out, rest.data);
  stripe.in_flight.push_back({rest, position});
  stripe.in_flight.back().nbytes = nbytes;
  if (rest.again) {
    rails_[stripe.rail].resent += nbytes;
  } else {
    rails_[stripe.rail].sent += nbytes;
  }
  rest.data += nbytes;
  rest.offset += nbytes;
  rest.nbytes -= nbytes;
  waiting_bytes_ -= nbytes;
  if (rest.nbytes) return;
  if (!rest.again) unsent_.erase(rest.key);
  waiting_.pop_front();
}

bool Stripes::write(Stripe& stripe) {
  if (!stripe.out_left) return false;
  const size_t of_payload = std::min<size_t>(stripe.out_left, stripe.out.payload);
  const size_t of_header = stripe.out_left - of_payload;
  const size_t sent = stripe.stream().write(
      {iovec{reinterpret_cast<char*>(&stripe.out + 1) - of_header, of_header},
       iovec{const_cast<char*>(stripe.out_data) + stripe.out.payload - of_payload, of_payload}});
  stripe.out_left -= sent;
  if (!stripe.out_left) stripe.out_orphan = std::string();
  return sent > 0;
}

}  // namespace hetccl
