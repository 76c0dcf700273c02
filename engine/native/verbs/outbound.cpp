#include "outbound.hpp"

#include <algorithm>
#include <cstring>
#include <ranges>

namespace hetccl::verbs {

bool Outbound::accept(const Cargo& cargo, const Grant& grant) {
  if (!grant.nbytes || grant.nbytes > kSpanBytes || grant.offset > cargo.nbytes ||
      grant.nbytes > cargo.nbytes - grant.offset || granted_.size() >= kSlots) {
    return false;
  }
  granted_.push_back({cargo.key, cargo.data + grant.offset, grant});
  return true;
}

// Equal rails take turns, so that short messages spread too.
size_t Outbound::least_busy() {
  size_t best = next_rail_ % rails_.size();
  for (size_t turn = 1; turn < rails_.size(); ++turn) {
    const size_t rail = (next_rail_ + turn) % rails_.size();
    if (flights_[rail].size() < flights_[best].size()) best = rail;
  }
  return best;
}

bool Outbound::write() {
  bool moved = false;
  for (size_t at; !granted_.empty() && flights_[at = least_busy()].size() < kFlights;
       moved = true) {
    Span& span = granted_.front();
    const Grant& grant = span.grant;
    const uint32_t nbytes = std::min<uint32_t>(kPieceBytes, grant.nbytes - span.written);
    const char* data = span.data + span.written;
    Flight flight{span.key};
    if (!rails_[at].route.port->find(data, nbytes)) {
      flight = {std::nullopt, blocks_.take()};
      if (!flight.block) break;
      data = static_cast<char*>(std::memcpy(flight.block.get(), data, nbytes));
    }
    flights_[at].push_back(std::move(flight));
    rails_[at].pairs->out.write(kFlightId, data, nbytes,
                                {grant.address + span.written, grant.keys[at]},
                                grant.slot * kPiecesASpan + span.written / kPieceBytes);
    rails_[at].sent += nbytes;
    next_rail_ = at + 1;
    if ((span.written += nbytes) == grant.nbytes) granted_.pop_front();
  }
  return moved;
}

bool Outbound::release(const Key& key) {
  if (std::ranges::count(granted_, key, &Span::key)) return false;
  for (Flight& flight : std::views::join(flights_)) {
    if (flight.reads == key) flight.reads.reset();
  }
  return true;
}

bool Outbound::exposes(uint64_t group) const {
  return std::ranges::any_of(std::views::join(flights_), [&](const Flight& flight) {
    return flight.reads && flight.reads->group == group;
  });
}

void Outbound::restart() {
  granted_.clear();
  for (auto& flights : flights_) flights.clear();
}

void Outbound::forget(uint64_t group) {
  std::erase_if(granted_, [&](const Span& span) { return span.key.group == group; });
}

bool Outbound::idle() const {
  return granted_.empty() && std::ranges::all_of(flights_, &std::deque<Flight>::empty);
}

}  // namespace hetccl::verbs
