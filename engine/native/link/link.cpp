#include "link/link.hpp"

#include <algorithm>

namespace hetccl {
namespace {

// Once the peer has closed one stream, the others get this long, after their last byte, to end too.
constexpr auto kDrainTimeout = 1s;
constexpr auto kRailChoiceInterval = 1ms;

// No queue pair can carry the frame that names it, and a process may exit right after the others.
bool needs_socket(FrameType type) {
  return type == FrameType::renew || type == FrameType::failure || type == FrameType::goodbye ||
         type == FrameType::hang_up;
}

}  // namespace

void Link::connect(std::vector<RailStreams> rails, std::unique_ptr<Transport> transport,
                   bool checksums) {
  transport_ = std::move(transport);
  if (checksums) {
    control_.enable_checksums();
    stripes_.enable_checksums();
  }
  for (size_t at = 0; at < rails.size(); ++at)
    reconnect(transport_rails() + at, std::move(rails[at]));
  attached_ = true;
  if (transport_) transport_->start(*this);
}

void Link::disconnect() {
  attached_ = false;
  broken_ = true;
  transport_.reset();
  rail_set_.disconnect();
  stripes_.disconnect();
  control_.disconnect();
}

std::vector<Watched*> Link::watched() const {
  std::vector<Watched*> all = rail_set_.watched();
  if (transport_) std::ranges::copy(transport_->watched(), std::back_inserter(all));
  return all;
}

std::vector<RailState> Link::rails() {
  check_liveness();
  std::vector<RailState> all;
  for (size_t at = 0; at < transport_rails(); ++at) all.push_back(transport_->rail(at));
  std::ranges::copy(rail_set_.rails(), std::back_inserter(all));
  return all;
}

void Link::reconnect(size_t rail, RailStreams streams) {
  const size_t stream_rail = rail - transport_rails();
  rail_set_.connect(stream_rail, streams);
  control_.connect(rail, std::move(streams.control), false);
  stripes_.connect(stream_rail, std::move(streams.stripes));
  rails_changed();
}

RailState& Link::rail_state(size_t rail) {
  const size_t first = transport_rails();
  return rail < first ? transport_->rail(rail) : rail_set_.rails().at(rail - first);
}

void Link::set_tier(size_t rail, uint32_t tier) {
  const size_t first = transport_rails();
  RailState& state = rail_state(rail);
  const bool is_promoted = tier < state.tier;
  state.tier = tier;
  if (is_promoted && rail >= first) stripes_.reset_meters(rail - first);
  last_rail_choice_ = {};
}

void Link::set_fault(size_t rail, const std::string& why) {
  if (rail < transport_rails()) transport_->set_fault(rail, why);
}

bool Link::transport_is_usable() const {
  for (size_t at = 0; at < transport_rails(); ++at) {
    const RailState& rail = transport_->rail(at);
    if (rail.fault.empty() && rail.tier < RailState::kExcluded) return true;
  }
  return false;
}

bool Link::needs_failed_transport() const {
  return transport_ && !transport_is_usable() && transport_->expects();
}

void Link::rails_changed() {
  notes_.emplace_back();
  last_rail_choice_ = {};
}

void Link::post(Frame frame, std::span<const char> payload) {
  if (broken_) return;
  control_.post(frame, payload);
  if (needs_socket(frame.type)) control_.bypass_transport();
}

void Link::cut(std::string_view why) {
  if (std::exchange(is_cut_, true)) return;
  fault_ = why;
  rail_set_.abandon_failed();
  post({FrameType::hang_up}, why);
}

bool Link::pump_transport(Clock::time_point now) {
  if (!transport_ || is_cut_) return false;
  for (size_t rail = 0; rail < transport_rails(); ++rail) {
    if (auto stream = transport_->take_control_stream(rail)) {
      control_.connect(rail, std::move(stream), true);
      last_rail_choice_ = {};
    }
  }
  const bool moved = transport_->pump(now);
  for (const MessageBuffer& buffer : transport_->take_host_receives()) {
    stripes_.expect(buffer);
    grant(buffer.key);
  }
  return moved;
}

bool Link::pump(Clock::time_point now) {
  if (!attached_) return false;
  bool moved = pump_transport(now);
  const bool has_frames = control_.read(
      [&](const Frame& frame) { return admit(frame); },
      [&](const Frame& frame, std::string payload) { dispatch(frame, std::move(payload)); },
      [&] { cut(kMalformed); });
  if (has_frames) {
    moved = true;
    pump_transport(now);
  }
  flush();  // A grant goes ahead of this end's own pieces.
  if (!is_cut_) moved |= stripes_.pump(now, control_.received());
  if (rail_set_.check(false)) rails_changed();
  if (now > last_rail_choice_ + kRailChoiceInterval) {
    last_rail_choice_ = now;
    control_.choose_rail(now);
  }
  flush();

  const bool ending = rail_set_.peer_has_gone();
  // The peer's last frames may be on the transport, which is read once more after the sockets end.
  const bool is_drained = rail_set_.all_ended() && (!transport_ || (breaking_since_ && !moved));
  if (ending && (moved || !breaking_since_)) breaking_since_ = now;
  if (is_cut_ || (ending && (is_drained || now > *breaking_since_ + kDrainTimeout))) disconnect();
  return moved;
}

bool Link::check_liveness() {
  const bool changed = rail_set_.check(true);
  if (changed) rails_changed();
  return changed;
}

void Link::flush() { control_.flush(); }

// Every length from the wire is bounded here, before it is used.
std::optional<char*> Link::admit(const Frame& frame) {
  const bool is_eager = frame.type == FrameType::eager;
  if (frame.type > FrameType::renew || frame.type == FrameType::data ||
      frame.payload > (is_eager ? eager_bytes() : kEagerBytes) ||
      (is_eager && frame.size != frame.payload)) {
    cut(kMalformed);
  }
  return is_cut_ ? std::nullopt : std::optional<char*>(nullptr);
}

void Link::dispatch(const Frame& frame, std::string payload) {
  switch (frame.type) {
    case FrameType::eager:
    case FrameType::offer:
    case FrameType::device_offer:
    case FrameType::push:
      on_offer(frame, std::move(payload));
      break;
    case FrameType::grant:
      on_grant(frame, std::move(payload));
      break;
    case FrameType::renew:
      if (!transport_) return cut(kMalformed);
      transport_->on_frame(frame, payload);
      post({FrameType::receipt});  // The peer waits for it before it sends frames on the transport.
      break;
    case FrameType::landed:
      stripes_.on_landed(frame);
      break;
    case FrameType::hang_up:
      if (!std::exchange(is_cut_, true)) fault_ = "it gave up on this rank, saying: " + payload;
      break;
    case FrameType::receipt:
      break;
    case FrameType::note:
      notes_.push_back(std::move(payload));
      break;
    case FrameType::ack:
      on_ack(frame.key);
      break;
    case FrameType::credit:
      credit_ = std::min(kEagerCredit, credit_ + std::min<size_t>(frame.size, kEagerCredit));
      push_credit_ += frame.claim;
      break;
    default:
      events_.push_back({LinkEvent::control, {}, frame, std::move(payload)});
  }
}

}  // namespace hetccl
