#include "link/control.hpp"

namespace hetccl {
namespace {

// After receiving this many bytes without replying, this end sends a receipt.
constexpr size_t kReceiptBytes = 256 << 10;

}  // namespace

void Control::connect(size_t rail, std::unique_ptr<Stream> stream, bool on_transport) {
  ControlConnection connection{Channel(std::move(stream), checksums_ && !on_transport), rail,
                               on_transport};
  const auto [entry, is_new] = connections_.insert_or_assign(rail, std::move(connection));
  if (!current_) current_ = &entry->second;
}

void Control::disconnect() {
  current_ = nullptr;
  connections_.clear();
  log_ = std::string();
}

void Control::enable_checksums() {
  checksums_ = true;
  Frame frame;  // Those that were posted before the link opened need them too.
  for (size_t at = 0; at < log_.size(); at += sizeof frame + frame.payload) {
    std::memcpy(&frame, &log_[at], sizeof frame);
    seal(frame, log_.data() + at + sizeof frame);
    std::memcpy(&log_[at], &frame, sizeof frame);
  }
}

void Control::post(Frame frame, std::span<const char> payload) {
  frame.payload = payload.size();
  frame.position = end();
  frame.received = reported_ = received_;
  if (checksums_) seal(frame, payload.data());
  log_.append(reinterpret_cast<const char*>(&frame), sizeof frame);
  log_.append(payload.data(), payload.size());
}

const Frame& Control::record_received(const Frame& frame) {
  received_ += sizeof frame + frame.payload;
  acknowledged_ = std::max(acknowledged_, frame.received);
  if (const size_t stale = acknowledged_ - start_; 2 * stale >= log_.size()) {
    log_.erase(0, stale);
    start_ = acknowledged_;
  }
  if (received_ - reported_ >= kReceiptBytes) post({FrameType::receipt});
  return frame;
}

size_t Control::ControlConnection::write(std::string_view bytes) {
  size_t done = 0;
  for (size_t sent = 1; sent && done < bytes.size(); done += sent)
    sent = stream().write({iovec{const_cast<char*>(&bytes[done]), bytes.size() - done}});
  return done;
}

void Control::flush() {
  if (!current_) return;
  const bool bypass_is_over = is_bypassing_ && acknowledged_ >= bypass_until_;
  if (current_->on_transport ? !is_open(*current_) : bypass_is_over) choose_rail(Clock::now());
  if (current_->has_written(end())) return;
  ControlConnection& connection = *current_;
  has_backlog_ = true;
  connection.write_rest();
  if (!connection.rest.empty()) return;
  const auto fresh =
      std::string_view(log_).substr(std::max(connection.next, acknowledged_) - start_);
  connection.next = end();
  if (needs_stall_check()) connection.meter.queue(fresh.size(), Clock::now());
  connection.rest = fresh.substr(connection.write(fresh));
}

// The kernel goes on sending after a process has ended, but a NIC does not.
bool Control::flushed(uint64_t position) const {
  if (!current_ || acknowledged_ >= position) return true;
  const size_t on_nic = current_->on_transport ? current_->stream().undelivered() : 0;
  return current_->next >= position + current_->rest.size() + on_nic;
}

bool Control::delivered() const {
  return connections_.empty() || acknowledged_ == end() ||
         std::ranges::any_of(connections_, [&](const auto& entry) {
           const Stream& stream = entry.second.stream();
           return entry.second.has_written(end()) && !stream.ended() && !stream.undelivered();
         });
}

bool Control::is_open(const ControlConnection& connection) const {
  return acknowledged_ >= bypass_until_ && !connection.stream().ended() &&
         state_of_(connection.rail).tier < RailState::kExcluded;
}

auto Control::penalty(ControlConnection& connection, Clock::time_point now) {
  Meter& meter = connection.meter;
  const Stream& stream = connection.stream();
  if (meter.backlog()) {
    const size_t left = connection.rest.size() + stream.undelivered();
    meter.read(meter.queued() - std::min(left, meter.queued()), now);
  }
  const bool stalled = meter.backlog() && stream.stalled(meter.time_without_progress(now));
  const bool is_barred = connection.on_transport && (stalled || !is_open(connection));
  return std::tuple(is_barred, !connection.on_transport, stream.ended(),
                    state_of_(connection.rail).penalty(), stalled);
}

void Control::choose_rail(Clock::time_point now) {
  is_bypassing_ = acknowledged_ < bypass_until_;
  if (connections_.size() < 2) return;
  auto best = penalty(*current_, now);
  for (auto& [rail, connection] : connections_) {
    if (&connection == current_) continue;
    connection.write_rest();  // Or one that was left when it stalled would never recover.
    if (const auto other = penalty(connection, now); other < best) {
      best = other;
      current_ = &connection;
    }
  }
  has_backlog_ = !current_->has_written(end()) || current_->meter.backlog();
}

}  // namespace hetccl
