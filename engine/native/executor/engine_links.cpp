// The part of the engine that watches the links' descriptors, pumps them, and passes their notes to
// Python.
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <system_error>

#include "executor/engine.hpp"

namespace hetccl {
namespace {

constexpr auto kLivenessCheck = 200ms;
constexpr size_t kMaxNews = 4096;

}  // namespace

void Engine::watch(int fd, uint32_t events) {
  epoll_event event{events, {.fd = fd}};
  if (epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event) && errno != EEXIST) {
    throw std::system_error(errno, std::generic_category(), "epoll_ctl");
  }
}

std::weak_ptr<Link> Engine::attach(uint64_t process_id, std::vector<RailStreams> rails,
                                   std::unique_ptr<Transport> transport, bool checksums) {
  Lock lock = enter();
  const auto peer = link(process_id);
  if (peer->attached() || rails.empty()) throw std::logic_error("the link cannot be attached");
  peer->connect(std::move(rails), std::move(transport), checksums);
  rewatch(peer);
  schedule_pump(peer);
  changed();
  return peer;
}

// A descriptor that is closed leaves the epoll by itself.
void Engine::rewatch(const std::shared_ptr<Link>& peer) {
  std::erase_if(watched_, [&](const auto& entry) { return entry.second.first == peer.get(); });
  std::erase_if(polled_, [&](const auto& entry) { return entry.first == peer.get(); });
  for (Watched* source : peer->watched()) {
    if (auto* pipe = dynamic_cast<Polled*>(source)) polled_.emplace_back(peer.get(), pipe);
    watched_[source->fd()] = {peer.get(), source};
    watch(source->fd(), source->interest() | EPOLLET);
  }
}

bool Engine::attached(uint64_t process_id) {
  Lock lock = enter();
  return links_.contains(process_id) && links_[process_id]->attached();
}

bool Engine::connected(uint64_t process_id) {
  Lock lock = enter();
  return links_.contains(process_id) && links_[process_id]->attached() &&
         !links_[process_id]->breaking();
}

void Engine::with_link(const std::weak_ptr<Link>& weak, const std::function<void(Link&)>& body) {
  Lock lock = enter();
  const auto peer = weak.lock();
  if (!peer || peer->broken()) return;
  body(*peer);
  if (peer->notes().empty()) return;
  schedule_pump(peer);
  changed();
}

void Engine::change_link(const std::weak_ptr<Link>& weak,
                         const std::function<void(Link&)>& change) {
  with_link(weak, [&](Link& peer) {
    change(peer);
    rewatch(weak.lock());
    schedule_pump(weak.lock());
    changed();
  });
}

void Engine::send_note(uint64_t process_id, std::string_view note) {
  Lock lock = enter();
  const auto peer = links_.find(process_id);
  if (peer == links_.end()) return;
  peer->second->post({FrameType::note}, note);
  schedule_pump(peer->second);
  changed();
}

Engine::Notes Engine::take_notes() {
  Lock lock = enter();
  eventfd_t count;
  eventfd_read(notes_bell_, &count);
  return std::exchange(notes_, {});
}

void Engine::forward_notes(Link& peer) {
  if (peer.notes().empty()) return;
  for (std::string& note : std::exchange(peer.notes(), {})) {
    if (notes_.size() >= kMaxNews && !note.empty()) return peer.cut("it sent too many notes");
    notes_.emplace_back(peer.process_id(), std::move(note));
    eventfd_write(notes_bell_, 1);
  }
}

std::shared_ptr<Link> Engine::link(uint64_t process_id) {
  auto& peer = links_[process_id];
  if (!peer) {
    peer = std::make_shared<Link>(process_id, [this](const Key& key) {
      const Group* group = find(key);
      return group && !group->failure();
    });
    for (const auto& [id, group] : groups_) group->add_link(peer);
  }
  return peer;
}

void Engine::schedule_pump(const std::shared_ptr<Link>& peer) { busy_.insert(peer); }

void Engine::run_link_timers(Clock::time_point now) {
  if (!may_stall_.empty() && now >= last_stall_check_ + kStallCheck) {
    last_stall_check_ = now;
    busy_.merge(may_stall_);
    may_stall_.clear();
  }
  if (now < last_liveness_check_ + kLivenessCheck) return;
  last_liveness_check_ = now;
  for (const auto& [process_id, peer] : links_) {
    if (peer->check_liveness()) schedule_pump(peer);
  }
}

bool Engine::pump_links(Clock::time_point now) {
  bool moved = false;
  for (const auto& peer : std::exchange(busy_, {})) {
    const bool was_broken = peer->broken();
    bool progressed = peer->pump(now);
    for (auto& events = peer->events(); !events.empty(); progressed = true) {
      LinkEvent event = std::move(events.front());
      events.pop_front();
      Group* group = find(event.kind == LinkEvent::control ? event.frame.key : event.transfer.key);
      if (group) group->handle(peer->process_id(), event, now);
    }
    peer->flush();
    if (peer->broken() && !was_broken) {
      for (const auto& [id, group] : groups_)
        group->report_unreachable(peer->process_id(), Detail(peer->fault()));
      rewatch(peer);
      peer->notes().emplace_back();
      links_.erase(peer->process_id());
      progressed = true;
    } else if (!peer->broken() && (progressed || peer->needs_polling())) {
      schedule_pump(peer);
    }
    forward_notes(*peer);
    if (peer->needs_stall_check()) may_stall_.insert(peer);
    moved |= progressed;
  }
  // What one link's events made the groups say to another must be out before they retire.
  for (const auto& peer : busy_) peer->flush();
  return moved;
}

}  // namespace hetccl
