#include "writer.hpp"

#include <endian.h>

#include <algorithm>
#include <stdexcept>

namespace hetccl::verbs {
namespace {

Rails make_rails(const std::vector<Route>& routes) {
  if (routes.empty() || routes.size() > kMostRails) throw std::length_error("1 to 16 rails");
  return Rails(routes.begin(), routes.end());
}

}  // namespace

Writer::Writer(const std::vector<Route>& routes, std::shared_ptr<Bounce> bounce, size_t eager_bytes)
    : bounce_(std::move(bounce)),
      eager_bytes_(eager_bytes),
      rails_(make_rails(routes)),
      in_(rails_, bounce_->in),
      out_(rails_, bounce_->out) {}

Writer::~Writer() { stop(); }

void Writer::start(Owner& owner) {
  owner_ = &owner;
  in_.start(owner);
  announce();
}

// The NICs let go of all memory first, and only then are the shared blocks given back.
void Writer::stop() {
  stopped_ = true;
  for (Rail& rail : rails_) rail.pairs.reset();
  in_.restart();
  out_.restart();
}

template <class Body>
void Writer::guard(Body body) {
  try {
    if (!stopped_) body();
  } catch (const std::exception& error) {
    stop();
    owner_->cut(error.what());
  }
}

void Writer::renew(uint64_t generation) {
  generation_ = generation;
  connected_ = false;
  for (Rail& rail : rails_) {
    rail.pairs = std::make_unique<Rail::Pairs>(rail);  // Made first, so that its numbers differ.
    while (!rail.completions.poll().empty()) {
    }
  }
  in_.restart();
  out_.restart();
  announce();
}

void Writer::announce() {
  Renewal ours{generation_};
  for (size_t at = 0; at < rails_.size(); ++at) {
    ours.out[at] = rails_[at].pairs->out.name();
    ours.in[at] = rails_[at].pairs->in.name();
  }
  owner_->post({FrameType::renew}, bytes_of(&ours));
}

// The peer hears of these pairs before it hears any grant, so it too is connected by then.
void Writer::connect(const Renewal& theirs) {
  for (size_t at = 0; at < rails_.size(); ++at) {
    auto& [out, in, flush] = *rails_[at].pairs;
    const Route& route = rails_[at].route;
    for (uint32_t credit = 0; credit < kSlots * kPiecesASpan; ++credit)
      in.await_arrival(kArrivalId);
    in.connect(route.there, theirs.out[at]);
    out.connect(route.there, theirs.in[at]);
    if (flush) flush->connect(route.here, flush->name());
  }
  connected_ = true;
}

void Writer::hear(const Frame& frame, const std::string& payload) {
  guard([&] {
    if (frame.type == FrameType::renew) {
      const auto theirs = parse<Renewal>(payload);
      if (!theirs) return owner_->cut(kMalformed);
      if (theirs->generation > generation_) renew(theirs->generation);
      if (theirs->generation == generation_ && !connected_) connect(*theirs);
      return;
    }
    const auto grant = parse<Grant>(payload);
    const auto cargo = owner_->offered(frame.key);
    if (!grant || (cargo && grant->generation == generation_ && !out_.accept(*cargo, *grant))) {
      owner_->cut(kMalformed);
    }
  });
}

void Writer::cancel(uint64_t group) {
  guard([&] {
    if (in_.exposes(group) || out_.exposes(group)) renew(generation_ + 1);
  });
  in_.forget(group);
  out_.forget(group);
}

bool Writer::pump() {
  bool moved = false;
  guard([&] {
    for (size_t rail = 0; rail < rails_.size(); ++rail) {
      for (const ibv_wc& completion : rails_[rail].completions.poll()) {
        on_completion(rail, completion);
        moved = true;
      }
    }
    if (connected_) moved |= in_.grant(generation_) | out_.write();
  });
  return moved;
}

void Writer::on_completion(size_t rail, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) {
    const std::string device = ibv().get_device_name(rails_[rail].route.port->context()->device);
    throw std::runtime_error("RDMA on " + device + " failed with " +
                             ibv().wc_status_str(completion.status) + "; run `hetccl doctor`");
  }
  if (completion.wr_id == kFlightId) return out_.on_completion(rail);
  if (completion.wr_id != kArrivalId) return in_.on_completion(completion.wr_id);
  rails_[rail].pairs->in.await_arrival(kArrivalId);
  in_.on_arrival(be32toh(completion.imm_data));
}

std::vector<Watched*> Writer::watched() {
  std::vector<Watched*> queues;
  for (Rail& rail : rails_) queues.push_back(&rail.completions);
  return queues;
}

std::vector<uint64_t> Writer::sent() const {
  std::vector<uint64_t> bytes;
  for (const Rail& rail : rails_) bytes.push_back(rail.sent);
  return bytes;
}

bool Writer::direct() const {
  return std::ranges::all_of(rails_,
                             [](auto& rail) { return rail.route.port->has_device_memory(); });
}

}  // namespace hetccl::verbs
