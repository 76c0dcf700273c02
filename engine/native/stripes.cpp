#include "stripes.hpp"

#include <algorithm>

namespace hetccl {

Stripes::Stripes(std::vector<std::unique_ptr<Stream>> streams) {
  for (auto& stream : streams) stripes_.push_back({Channel(std::move(stream))});
}

void Stripes::expect(const Cargo& cargo) {
  const size_t pieces = (cargo.nbytes + kPieceBytes - 1) / kPieceBytes;
  expected_.emplace(cargo.key, Incoming{cargo, std::vector<bool>(pieces), pieces});
  owner_->post({FrameType::grant, 0, cargo.key});
}

void Stripes::hear(const Frame& frame, const std::string&) {
  if (frame.type != FrameType::grant) return owner_->cut(kMalformed);
  if (auto cargo = owner_->offered(frame.key); cargo && cargo->nbytes) granted_.push_back({*cargo});
}

bool Stripes::release(const Key& key) {
  auto carries = [&](const Stripe& stripe) { return stripe.out_left && stripe.out.key == key; };
  return !std::ranges::count(granted_, key, &Cargo::key) && std::ranges::none_of(stripes_, carries);
}

void Stripes::cancel(uint64_t group) {
  std::erase_if(expected_, [&](const auto& entry) { return entry.first.group == group; });
  std::erase_if(granted_, [&](const Cargo& cargo) { return cargo.key.group == group; });
  for (Stripe& stripe : stripes_) {
    stripe.channel.divert(group);
    if (stripe.out_left && stripe.out.key.group == group) {
      stripe.out_orphan = std::string(stripe.out_data, stripe.out.payload);
      stripe.out_data = stripe.out_orphan.data();
    }
  }
}

bool Stripes::pump() {
  bool moved = false;
  const size_t first = first_;
  for (size_t turn = 0; turn < stripes_.size(); ++turn) {
    const size_t index = (first + turn) % stripes_.size();
    Stripe& stripe = stripes_[index];
    moved |= stripe.channel.read([&](const Frame& frame) { return place(frame); },
                                 [&](const Frame& frame, const std::string&, bool placed) {
                                   if (placed) take(frame.key);
                                 });
    if (!stripe.out_left && stripe.channel.stream().writable() && !granted_.empty()) {
      load(stripe);
      first_ = index + 1;  // So that short messages spread too.
    }
    moved |= write(stripe);
  }
  return moved;
}

std::optional<char*> Stripes::place(const Frame& frame) {
  if (frame.type == FrameType::data && frame.payload <= kPieceBytes) {
    const auto wanted = expected_.find(frame.key);
    if (wanted == expected_.end()) return nullptr;
    Incoming& incoming = wanted->second;
    const size_t offset = frame.size, piece = offset / kPieceBytes;
    if (offset % kPieceBytes == 0 && piece < incoming.arrived.size() &&
        frame.payload == std::min(kPieceBytes, incoming.nbytes - offset)) {
      if (incoming.arrived[piece]) return nullptr;  // A piece that comes twice counts once.
      incoming.arrived[piece] = true;
      return incoming.data + offset;
    }
  }
  owner_->cut(kMalformed);
  return std::nullopt;
}

void Stripes::take(const Key& key) {
  if (--expected_.at(key).missing) return;
  expected_.erase(key);
  owner_->arrived(key);
}

void Stripes::load(Stripe& stripe) {
  Outgoing& message = granted_.front();
  const uint32_t nbytes = std::min(kPieceBytes, message.nbytes - message.queued);
  stripe.out = {FrameType::data, nbytes, message.key, 0, message.queued};
  stripe.out_data = message.data + message.queued;
  stripe.out_left = sizeof(Frame) + nbytes;
  stripe.sent += nbytes;
  if ((message.queued += nbytes) == message.nbytes) granted_.pop_front();
}

bool Stripes::write(Stripe& stripe) {
  if (!stripe.out_left) return false;
  const size_t of_payload = std::min<size_t>(stripe.out_left, stripe.out.payload);
  const size_t of_header = stripe.out_left - of_payload;
  const size_t sent = stripe.channel.stream().write(
      {iovec{reinterpret_cast<char*>(&stripe.out + 1) - of_header, of_header},
       iovec{const_cast<char*>(stripe.out_data) + stripe.out.payload - of_payload, of_payload}});
  stripe.out_left -= sent;
  if (!stripe.out_left) stripe.out_orphan = std::string();
  return sent > 0;
}

std::vector<Watched*> Stripes::watched() {
  std::vector<Watched*> streams;
  for (const Stripe& stripe : stripes_) streams.push_back(&stripe.channel.stream());
  return streams;
}

std::vector<uint64_t> Stripes::sent() const {
  std::vector<uint64_t> bytes;
  for (const Stripe& stripe : stripes_) bytes.push_back(stripe.sent);
  return bytes;
}

bool Stripes::some_ended() const {
  return std::ranges::any_of(stripes_, [](auto& each) { return each.channel.stream().ended(); });
}

bool Stripes::all_ended() const {
  return std::ranges::all_of(stripes_, [](auto& each) { return each.channel.stream().ended(); });
}

}  // namespace hetccl
