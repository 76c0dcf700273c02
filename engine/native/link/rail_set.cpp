#include "link/rail_set.hpp"

#include <algorithm>
#include <cerrno>
#include <stdexcept>

namespace hetccl {

void RailSet::connect(size_t rail, RailStreams& streams) {
  if (rail > rails_.size() || streams.stripes.empty()) throw std::out_of_range("no such rail");
  if (rail == rails_.size()) {
    rails_.emplace_back();
    connections_.emplace_back();
  } else {
    rails_[rail].set_fault("the peer found it broken");
    rails_[rail].set_fault("");
  }
  Connections& connections = connections_[rail];
  for (Stream* stream : connections.streams) stream->abandon();
  connections = {std::move(streams.lifeline), {streams.control.get()}};
  if (connections.lifeline) connections.streams.push_back(connections.lifeline.get());
  for (const auto& stripe : streams.stripes) connections.streams.push_back(stripe.get());
}

bool RailSet::check(bool with_liveness) {
  bool changed = false;
  for (size_t at = 0; at < connections_.size(); ++at) {
    RailState& rail = rails_[at];
    if (char none; connections_[at].lifeline) connections_[at].lifeline->read(&none, 1);
    const char* fault = "";
    if (with_liveness) rail.packets = rail.lost = 0;
    for (const Stream* stream : connections_[at].streams) {
      if (stream->ended()) {
        peer_has_gone_ |= !stream->error();
        fault = stream->error() == ETIMEDOUT ? "it fell silent" : "a connection on it was reset";
      } else if (with_liveness) {
        const Stream::Health health = stream->health();
        rail.packets += health.packets;
        rail.lost += health.lost;
        if (health.stuck) fault = "its packets are lost every time, as when its MTU is too large";
        if (health.silent) fault = "it fell silent";
      }
    }
    const uint32_t corrupted =
        std::ranges::count(connections_[at].streams, EBADMSG, &Stream::error);
    rail.corrupted += corrupted - std::exchange(connections_[at].corrupted, corrupted);
    if (corrupted) fault = "a frame on it failed its checksum";
    if (!peer_has_gone_ && (*fault || with_liveness)) changed |= rail.set_fault(fault);
  }
  return changed;
}

void RailSet::abandon_failed() {
  for (size_t at = 0; at < connections_.size(); ++at) {
    if (rails_[at].fault.empty()) continue;
    for (Stream* stream : connections_[at].streams) stream->abandon();
  }
}

bool RailSet::all_ended() const {
  return std::ranges::all_of(connections_, [](const Connections& each) {
    return std::ranges::all_of(each.streams, &Stream::ended);
  });
}

std::vector<Watched*> RailSet::watched() const {
  std::vector<Watched*> all;
  for (const Connections& each : connections_)
    all.insert(all.end(), each.streams.begin(), each.streams.end());
  return all;
}

}  // namespace hetccl
