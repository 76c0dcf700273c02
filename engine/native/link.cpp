#include "link.hpp"

#include <algorithm>
#include <cstring>

namespace hetccl {
namespace {

// Once one stream has ended, the others get this long, after their last byte, to end too.
constexpr auto kLastWords = 1s;
constexpr auto kSilence = 8s;

size_t eager_cost(size_t nbytes) { return nbytes + 256; }

template <class Map>
bool has_group(const Map& map, uint64_t group) {
  auto first = map.lower_bound(Key{group, 0, 0, 0});
  return first != map.end() && first->first.group == group;
}

}  // namespace

std::vector<Watched*> Link::connect(std::unique_ptr<Stream> control,
                                    std::unique_ptr<Carrier> carrier) {
  control_.emplace(std::move(control));
  carrier_ = std::move(carrier);
  carrier_->start(*this);
  std::vector<Watched*> watched = carrier_->watched();
  watched.push_back(&control_->stream());
  return watched;
}

void Link::send(Transfer transfer) {
  Frame frame{FrameType::offer, 0, transfer.key, transfer.digest, transfer.nbytes, transfer.claim};
  const size_t cost = eager_cost(transfer.nbytes);
  if (carrier_ && transfer.nbytes <= carrier_->eager_bytes() && cost <= credit_) {
    credit_ -= cost;
    frame.type = FrameType::eager;
    post(frame, {transfer.data, transfer.nbytes});
    events_.push_back({LinkEvent::done, std::move(transfer)});
  } else {
    post(frame);
    sends_.emplace(frame.key, std::move(transfer));
  }
}

void Link::recv(Transfer transfer) {
  const Key key = transfer.key;
  auto wanted = recvs_.emplace(key, Incoming{std::move(transfer)}).first;
  if (auto offer = offers_.extract(key)) match(wanted, offer.mapped());
}

void Link::post(Frame frame, std::span<const char> payload) {
  if (broken_) return;
  frame.payload = payload.size();
  outbox_.append(reinterpret_cast<const char*>(&frame), sizeof frame);
  outbox_.append(payload.begin(), payload.end());
}

void Link::match(std::map<Key, Incoming>::iterator wanted, const Offer& offer) {
  Incoming& incoming = wanted->second;
  const Frame& frame = offer.frame;
  consume(frame);
  if (frame.digest != incoming.digest || frame.claim != incoming.claim ||
      frame.size != incoming.nbytes) {
    events_.push_back({LinkEvent::disagreed, incoming, frame});
    return;
  }
  if (frame.type == FrameType::offer && incoming.nbytes) {
    incoming.matched = true;
    if (carrier_) carrier_->expect({frame.key, incoming.data, incoming.nbytes});
    return;
  }
  if (frame.type == FrameType::offer) post({FrameType::ack, 0, frame.key});
  if (incoming.nbytes) std::memcpy(incoming.data, offer.payload.data(), incoming.nbytes);
  events_.push_back({LinkEvent::done, std::move(incoming)});
  recvs_.erase(wanted);
}

void Link::consume(const Frame& frame) {
  if (frame.type != FrameType::eager) return;
  unconsumed_ -= eager_cost(frame.payload);
  owed_ += eager_cost(frame.payload);
  if (owed_ >= kEagerCredit / 2) post({.type = FrameType::credit, .size = std::exchange(owed_, 0)});
}

std::optional<Cargo> Link::offered(const Key& key) const {
  const auto sent = sends_.find(key);
  if (sent == sends_.end()) return std::nullopt;
  return Cargo{key, sent->second.data, sent->second.nbytes};
}

void Link::arrived(const Key& key) {
  post({FrameType::ack, 0, key});
  events_.push_back({LinkEvent::done, std::move(recvs_.extract(key).mapped())});
}

void Link::cut(std::string_view why) {
  if (!std::exchange(doomed_, true)) fault_ = why;
}

void Link::cancel(uint64_t group) {
  auto of_group = [&](const auto& entry) { return entry.first.group == group; };
  for (const auto& entry : offers_) {
    if (of_group(entry)) consume(entry.second.frame);
  }
  std::erase_if(offers_, of_group);
  std::erase_if(sends_, of_group);
  std::erase_if(recvs_, of_group);
  if (carrier_) carrier_->cancel(group);
}

bool Link::pump(Clock::time_point now) {
  if (!control_) return false;
  bool moved = control_->read(
      [&](const Frame& frame) { return admit(frame); },
      [&](const Frame& frame, std::string payload, bool) { dispatch(frame, std::move(payload)); });
  moved |= !doomed_ && carrier_->pump();
  flush();

  const bool hung_up = control_->stream().ended();
  const bool ending = hung_up || carrier_->some_ended();
  if (ending && (moved || !breaking_since_)) breaking_since_ = now;
  const bool ended = ending && now > *breaking_since_ + kLastWords;
  if (doomed_ || ended || (hung_up && carrier_->all_ended())) {
    broken_ = true;
    carrier_.reset();
    control_.reset();
  }
  return moved;
}

bool Link::fell_silent() { return doomed_ |= control_ && control_->stream().silent_for(kSilence); }

void Link::flush() {
  while (control_ && !outbox_.empty()) {
    size_t sent = control_->stream().write({iovec{outbox_.data(), outbox_.size()}});
    if (!sent) return;
    outbox_.erase(0, sent);
  }
}

// Every length from the wire is bounded here, before it is used.
std::optional<char*> Link::admit(const Frame& frame) {
  const bool is_eager = frame.type == FrameType::eager;
  if (frame.type > FrameType::renew || frame.type == FrameType::data ||
      frame.payload > (is_eager ? carrier_->eager_bytes() : kEagerBytes) ||
      (is_eager && frame.size != frame.payload)) {
    cut(kMalformed);
  }
  return doomed_ ? std::nullopt : std::optional<char*>(nullptr);
}

void Link::dispatch(const Frame& frame, std::string payload) {
  switch (frame.type) {
    case FrameType::eager:
      unconsumed_ += eager_cost(frame.payload);
      [[fallthrough]];
    case FrameType::offer:
      if (unconsumed_ > kEagerCredit || offers_.size() >= kMostOffers) {
        cut("it sent too many messages that nobody was receiving");
      } else if (auto wanted = recvs_.find(frame.key); wanted != recvs_.end()) {
        wanted->second.matched ? cut(kMalformed) : match(wanted, {frame, std::move(payload)});
      } else if (is_live_(frame.key)) {
        offers_.emplace(frame.key, Offer{frame, std::move(payload)});
      } else {
        consume(frame);
      }
      break;
    case FrameType::grant:
    case FrameType::renew:
      carrier_->hear(frame, payload);
      break;
    case FrameType::ack:
      if (auto sent = sends_.find(frame.key); sent != sends_.end()) {
        if (!carrier_->release(frame.key)) return cut(kMalformed);
        events_.push_back({LinkEvent::done, std::move(sent->second)});
        sends_.erase(sent);
      }
      break;
    case FrameType::credit:
      credit_ = std::min(kEagerCredit, credit_ + std::min<size_t>(frame.size, kEagerCredit));
      break;
    default:
      events_.push_back({LinkEvent::control, {}, frame, std::move(payload)});
  }
}

bool Link::delivered() const {
  return !control_ || (flushed() && !control_->stream().undelivered());
}

bool Link::awaited_by(uint64_t group) const {
  return has_group(sends_, group) || has_group(recvs_, group);
}

}  // namespace hetccl
