#include "link.hpp"

#include <algorithm>
#include <cstring>

namespace hetccl {
namespace {

// Once one socket has ended, the others get this long, after their last byte, to end too.
constexpr auto kLastWords = 1s;
constexpr auto kSilence = 8s;

size_t eager_cost(size_t nbytes) { return nbytes + 256; }

template <class Map>
bool has_group(const Map& map, uint64_t group) {
  auto first = map.lower_bound(Key{group, 0, 0, 0});
  return first != map.end() && first->first.group == group;
}

}  // namespace

Socket& Link::attach(int fd, bool control) {
  Channel* channel = channels_.emplace_back(new Channel{Socket(fd)}).get();
  // If both ends dialled at once there are two control sockets. Each end writes to only one.
  if (control && !control_) control_ = channel;
  if (!control) stripes_.push_back(channel);
  return channel->socket;
}

void Link::send(Transfer transfer) {
  Frame frame{FrameType::offer, 0, transfer.key, transfer.digest, transfer.nbytes, transfer.claim};
  if (control_ && transfer.nbytes <= kEagerBytes && eager_cost(transfer.nbytes) <= credit_) {
    credit_ -= eager_cost(transfer.nbytes);
    frame.type = FrameType::eager;
    post(frame, {transfer.data, transfer.nbytes});
    events_.push_back({LinkEvent::done, std::move(transfer)});
  } else {
    post(frame);
    sends_.emplace(frame.key, Outgoing{std::move(transfer)});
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
    incoming.missing = (incoming.nbytes + kPieceBytes - 1) / kPieceBytes;
    incoming.arrived.assign(incoming.missing, false);
    return post({FrameType::grant, 0, frame.key});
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

void Link::cancel(uint64_t group) {
  auto of_group = [&](const auto& entry) { return entry.first.group == group; };
  for (const auto& entry : offers_) {
    if (of_group(entry)) consume(entry.second.frame);
  }
  std::erase_if(offers_, of_group);
  std::erase_if(sends_, of_group);
  std::erase_if(recvs_, of_group);
  std::erase_if(granted_, [&](const Key& key) { return key.group == group; });
  for (auto& channel : channels_) {
    if (channel->in_place && channel->in.key.group == group) {
      channel->in_place = nullptr;
      channel->in_payload.resize(channel->in.payload);
    }
    if (channel->out_left && channel->out.key.group == group) {
      channel->out_orphan = std::string(channel->out_data, channel->out.payload);
      channel->out_data = channel->out_orphan.data();
    }
  }
}

bool Link::pump(Clock::time_point now) {
  bool moved = false;
  for (auto& channel : channels_) moved |= read(*channel);
  flush();
  moved |= stripe();

  size_t ended = std::ranges::count_if(channels_, [](auto& c) { return c->socket.ended(); });
  if (ended && (moved || !breaking_since_)) breaking_since_ = now;
  if (doomed_ || (ended && (ended == channels_.size() || now > *breaking_since_ + kLastWords))) {
    sever();
  }
  return moved;
}

bool Link::fell_silent() { return doomed_ |= control_ && control_->socket.silent_for(kSilence); }

void Link::sever() {
  broken_ = true;
  control_ = nullptr;
  stripes_.clear();
  channels_.clear();
}

void Link::flush() {
  while (control_ && !outbox_.empty()) {
    size_t sent = control_->socket.write({iovec{outbox_.data(), outbox_.size()}});
    if (!sent) return;
    outbox_.erase(0, sent);
  }
}

// Stops after about a piece, so that one fast socket cannot starve the rest.
bool Link::read(Channel& channel) {
  size_t total = 0;
  while (total < kPieceBytes && !doomed_) {
    const bool in_header = channel.in_done < sizeof(Frame);
    size_t got;
    if (in_header) {
      char* header = reinterpret_cast<char*>(&channel.in);
      got = channel.socket.read(header + channel.in_done, sizeof(Frame) - channel.in_done);
    } else {
      const size_t at = channel.in_done - sizeof(Frame);
      char* payload = channel.in_place ? channel.in_place : channel.in_payload.data();
      got = channel.socket.read(payload + at, channel.in.payload - at);
    }
    if (!got) break;
    total += got;
    channel.in_done += got;
    if (in_header && channel.in_done == sizeof(Frame)) place_payload(channel);
    if (!doomed_ && channel.in_done == sizeof(Frame) + channel.in.payload) dispatch(channel);
  }
  return total > 0;
}

// Every length from the wire is bounded here, before it is used.
void Link::place_payload(Channel& channel) {
  const Frame& frame = channel.in;
  const bool is_data = frame.type == FrameType::data;
  doomed_ |= frame.type > FrameType::goodbye;
  doomed_ |= frame.payload > (is_data ? kPieceBytes : kEagerBytes);
  doomed_ |= frame.type == FrameType::eager && frame.size != frame.payload;
  if (doomed_) return;
  if (auto wanted = is_data ? recvs_.find(frame.key) : recvs_.end(); wanted != recvs_.end()) {
    const Incoming& incoming = wanted->second;
    const size_t offset = frame.size, piece = offset / kPieceBytes;
    doomed_ = offset % kPieceBytes || piece >= incoming.arrived.size() ||
              frame.payload != std::min(kPieceBytes, incoming.nbytes - offset);
    if (doomed_) return;
    // A piece that comes twice counts once.
    if (!incoming.arrived[piece]) {
      wanted->second.arrived[piece] = true;
      channel.in_place = incoming.data + offset;
      return;
    }
  }
  channel.in_payload.resize(frame.payload);
}

void Link::dispatch(Channel& channel) {
  const Frame frame = channel.in;
  std::string payload = std::exchange(channel.in_payload, {});
  const bool placed = std::exchange(channel.in_place, nullptr) != nullptr;
  channel.in_done = 0;

  switch (frame.type) {
    case FrameType::eager:
      unconsumed_ += eager_cost(frame.payload);
      [[fallthrough]];
    case FrameType::offer:
      doomed_ = unconsumed_ > kEagerCredit || offers_.size() >= kMostOffers;
      if (auto wanted = recvs_.find(frame.key); wanted != recvs_.end()) {
        doomed_ |= !wanted->second.arrived.empty();
        if (!doomed_) match(wanted, {frame, std::move(payload)});
      } else if (is_live_(frame.key)) {
        offers_.emplace(frame.key, Offer{frame, std::move(payload)});
      } else {
        consume(frame);
      }
      break;
    case FrameType::grant:
      if (sends_.contains(frame.key)) granted_.push_back(frame.key);
      break;
    case FrameType::data:
      if (auto wanted = recvs_.find(frame.key); placed && --wanted->second.missing == 0) {
        post({FrameType::ack, 0, frame.key});
        events_.push_back({LinkEvent::done, std::move(wanted->second)});
        recvs_.erase(wanted);
      }
      break;
    case FrameType::ack:
      if (auto sent = sends_.find(frame.key); sent != sends_.end()) {
        auto carries = [&](const Channel* c) { return c->out_left && c->out.key == frame.key; };
        doomed_ =
            sent->second.queued < sent->second.nbytes || std::ranges::any_of(stripes_, carries);
        if (doomed_) break;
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

bool Link::stripe() {
  bool moved = false;
  size_t next_first = 0;
  for (size_t index = 0; index < stripes_.size(); ++index) {
    Channel& channel = *stripes_[index];
    while (!channel.out_left && channel.socket.writable() && !granted_.empty()) {
      auto entry = sends_.find(granted_.front());
      if (entry == sends_.end() || entry->second.queued == entry->second.nbytes) {
        granted_.pop_front();
        continue;
      }
      Outgoing& message = entry->second;
      const uint32_t nbytes = std::min(kPieceBytes, message.nbytes - message.queued);
      channel.out = {FrameType::data, nbytes, message.key, message.digest, message.queued};
      channel.out_data = message.data + message.queued;
      channel.out_left = sizeof(Frame) + nbytes;
      message.queued += nbytes;
      next_first = index + 1;
    }
    moved |= write(channel);
  }
  // The socket after the last one used goes first next time, so that short messages spread too.
  std::rotate(stripes_.begin(), stripes_.begin() + next_first, stripes_.end());
  return moved;
}

bool Link::write(Channel& channel) {
  if (!channel.out_left) return false;
  const size_t of_payload = std::min<size_t>(channel.out_left, channel.out.payload);
  const size_t of_header = channel.out_left - of_payload;
  const size_t sent = channel.socket.write(
      {iovec{reinterpret_cast<char*>(&channel.out + 1) - of_header, of_header},
       iovec{const_cast<char*>(channel.out_data) + channel.out.payload - of_payload, of_payload}});
  channel.out_left -= sent;
  if (!channel.out_left) channel.out_orphan = std::string();
  return sent > 0;
}

bool Link::delivered() const { return !control_ || (flushed() && !control_->socket.undelivered()); }

bool Link::awaited_by(uint64_t group) const {
  return has_group(sends_, group) || has_group(recvs_, group);
}

}  // namespace hetccl
