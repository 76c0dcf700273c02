#include "executor/engine.hpp"

#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

namespace hetccl {
namespace {

constexpr auto kCallerSpin = 200us, kProgressSpin = 10us;
constexpr auto kSpinWithoutYielding = 3us;
// A device cannot wake a thread, and the shortest sleep takes about 70 us. So a thread that has a
// core to itself spins this long for a flag. One that has lost its core does not, for a while.
constexpr auto kDeviceSpin = 20ms, kContendedBackOff = 5ms;
// While calls keep coming, the progress thread stays off the sockets: its wake-ups would slow them.
constexpr auto kStandBy = 20ms;
constexpr auto kTimerGrain = 50ms;

// Whether no other thread has lately wanted the core of the calling one. The kernel counts a
// switch as involuntary when a thread is preempted, and when it yields to one that was waiting.
bool has_core_to_itself(Clock::time_point now) {
  thread_local long switches = 0;
  thread_local Clock::time_point contended_until;
  if (now < contended_until) return false;
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  if (std::exchange(switches, usage.ru_nivcsw) == usage.ru_nivcsw) return true;
  contended_until = now + kContendedBackOff;
  return false;
}

}  // namespace

Engine::Engine(uint64_t process_id, size_t arena_bytes, size_t scratch_bytes)
    : process_id_(process_id),
      arena_(arena_bytes, scratch_bytes),
      bell_(process_id),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      notes_bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  watch(bell_.fd(), EPOLLIN);
  thread_ = std::thread(&Engine::serve, this);
}

Engine::Lock Engine::enter() {
  ++entering_;
  Lock lock(mutex_);
  --entering_;
  return lock;
}

bool Engine::direct(const Group& group, uint32_t rank) {
  Lock lock = enter();
  return group.direct(rank);
}

Group* Engine::find(const Key& key) const {
  auto entry = groups_.find(key.group);
  const bool current = entry != groups_.end() && entry->second->config().epoch == key.epoch;
  return current ? entry->second.get() : nullptr;
}

std::shared_ptr<Group> Engine::open(GroupConfig config, std::optional<ShmFile> file) {
  std::unique_ptr<ShmSegment> shm;
  if (file) {
    std::vector<ShmSegment::Member> members;
    for (uint32_t rank : config.island) members.push_back({rank, config.process_ids.at(rank)});
    shm = std::make_unique<ShmSegment>(file->fd, members, config.rank, file->slot_bytes, bell_);
  }
  EngineContext& context = *this;
  auto group = std::make_shared<Group>(context, std::move(config), std::move(shm));
  Lock lock = enter();
  for (const auto& [process_id, peer] : links_) group->add_link(peer);
  groups_[group->config().id] = group;
  return group;
}

void Engine::fail(Group& group, const Failure& why) {
  Lock lock = enter();
  group.fail(why);
  changed();
}

void Engine::report_unreachable(Group& group, uint32_t rank, const Detail& why) {
  Lock lock = enter();
  group.report_unreachable(group.config().process_ids.at(rank), why);
  changed();
}

std::optional<Failure> Engine::failure(const Group& group) {
  Lock lock = enter();
  return group.failure();
}

FlightRecorder::Snapshot Engine::snapshot(const Group& group) {
  Lock lock = enter();
  return group.snapshot();
}

void Engine::close(Group& group) {
  Lock lock = enter();
  group.close();
  std::erase(active_, &group);
  groups_.erase(group.config().id);
  changed();
}

void Engine::submit(Group& group, std::shared_ptr<Operation> operation, bool will_wait) {
  Lock lock = enter();
  // Whoever polls for the collective ahead of it on the stream will find this one in time.
  const bool follows = group.ends_on_stream() && !operation->envelope;
  admit(group, std::move(operation));
  if (!will_wait && !follows) changed();
}

void Engine::run(Group& group, const std::shared_ptr<Operation>& operation,
                 Clock::duration max_wait) {
  Lock lock = enter();
  admit(group, operation);
  wait(lock, *operation, max_wait);
}

void Engine::admit(Group& group, std::shared_ptr<Operation> operation) {
  group.submit(std::move(operation));
  if (!group.idle() && !std::ranges::count(active_, &group)) active_.push_back(&group);
}

// Wakes the other threads, which may have gone to sleep on a state that has since changed.
void Engine::changed() {
  if (has_sleeper_ && !std::exchange(rung_, true)) bell_.ring(process_id_);
  behind_sleeper_.notify_all();
  if (!waiters_) parked_.notify_one();
}

bool Engine::wait(const Operation& operation, Clock::duration max_wait) {
  if (operation.state.load() != Operation::kRunning) return true;
  Lock lock = enter();
  return wait(lock, operation, max_wait);
}

bool Engine::wait(Lock& lock, const Operation& operation, Clock::duration max_wait) {
  auto ended = [&] { return operation.state.load() != Operation::kRunning; };
  operation.waited = true;
  ++waiters_;
  if (has_sleeper_) changed();
  last_waiter_ = drive(lock, ended, operation.flag_range ? kProgressSpin : kCallerSpin, max_wait);
  --waiters_;
  if (!waiters_ && has_work()) parked_.notify_one();
  return ended();
}

void Engine::serve() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "hetccl-engine");
  Lock lock(mutex_);
  while (!stopping_) {
    auto stands_by = [&] {
      return stopping_ || waiters_ || (!has_work() && Clock::now() < last_waiter_ + kStandBy);
    };
    if (stands_by()) {
      parked_.wait_for(lock, kStandBy);
    } else {
      drive(lock, stands_by, kProgressSpin, 1h);
    }
  }
}

// Runs the progress loop until `done()` or the time is up. Returns the time at which its last turn
// began.
template <class Done>
Clock::time_point Engine::drive(Lock& lock, Done done, Clock::duration spin,
                                Clock::duration max_wait) {
  auto now = Clock::now(), last_progress = now;
  for (const auto until = now + max_wait; !done() && now < until; now = Clock::now()) {
    if (turn(now)) {
      if (has_sleeper_) changed();
      if (done()) break;
      last_progress = Clock::now();
    }
    const auto idle = now - last_progress;
    const bool spins =
        idle <= spin || (idle < kDeviceSpin && polls_flags() && has_core_to_itself(now));
    if (!spins) {
      sleep(lock, idle, until);
    } else if (entering_ || idle > kSpinWithoutYielding) {
      // Ranks often outnumber cores, and the one that we wait for may need this one.
      lock.unlock();
      do std::this_thread::yield();
      while (entering_);
      lock.lock();
    }
  }
  return now;
}

bool Engine::turn(Clock::time_point now) {
  bool moved = false;
  for (Group* group : active_) moved |= group->advance(now);
  // A shared-memory segment needs no system call, but a failure message must still get through.
  const bool on_shm = !active_.empty() && std::ranges::none_of(active_, &Group::needs_network);
  if (!on_shm || now > last_poll_ + 1ms) {
    poll_descriptors();
    last_poll_ = now;
  }
  run_link_timers(now);
  moved |= pump_links(now);
  for (Group* group : active_) moved |= group->retire();
  std::erase_if(active_, [](const Group* group) { return group->idle(); });
  // These go in the stream's order, since a flag that rose early would let an earlier operation
  // through.
  const size_t released = std::erase_if(abandoned_, [](const FlagRange& flag_range) {
    if (!flag_range.reached(0)) return false;
    flag_range.release(flag_range.span);
    return true;
  });
  return moved || released > 0;
}

void Engine::poll_descriptors() {
  for (auto [peer, pipe] : polled_) {
    if (pipe->ready()) schedule_pump(links_.at(peer->process_id()));
  }
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_, events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
    if (auto entry = watched_.find(event.data.fd); entry != watched_.end()) {
      auto [peer, source] = entry->second;
      source->notice(event.events);
      schedule_pump(links_.at(peer->process_id()));
    } else if (!has_sleeper_) {
      bell_.clear();  // A sleeping thread clears the doorbell itself.
    }
  }
}

// One thread sleeps on the sockets, and any others behind it.
void Engine::sleep(Lock& lock, Clock::duration idle, Clock::time_point until) {
  Clock::duration max_wait = std::min<Clock::duration>(until - Clock::now(), 1h);
  if (has_work()) max_wait = std::min<Clock::duration>(max_wait, kTimerGrain);
  if (!may_stall_.empty()) max_wait = std::min<Clock::duration>(max_wait, kStallCheck);
  // A device cannot wake a thread, so flags are polled: less often, the longer they stay still.
  if (!abandoned_.empty() || polls_flags()) {
    max_wait = std::min(max_wait, std::clamp<Clock::duration>(idle / 8, 20us, 1ms));
  }
  if (has_sleeper_) {
    behind_sleeper_.wait_for(lock, max_wait);
    return;
  }
  auto set_sleeping = [&](bool sleeping) {
    bool ready = false;
    for (const auto& [id, group] : groups_) {
      if (!group->shm()) continue;
      group->shm()->set_sleeping(sleeping && !group->idle());
      ready |= !group->idle() && group->shm()->can_advance();
    }
    for (auto [peer, pipe] : polled_) {
      pipe->set_sleeping(sleeping);
      ready |= pipe->ready();
    }
    has_sleeper_ = sleeping;
    return ready;
  };
  if (!set_sleeping(true) && max_wait > 0s) {
    lock.unlock();
    const auto seconds = std::chrono::floor<std::chrono::seconds>(max_wait);
    const timespec timeout{seconds.count(), std::chrono::nanoseconds(max_wait - seconds).count()};
    pollfd any{epoll_, POLLIN};
    ppoll(&any, 1, &timeout, nullptr);
    lock = enter();
  }
  set_sleeping(false);
  rung_ = false;
  last_poll_ = {};
  behind_sleeper_.notify_all();
}

void Engine::stop(Clock::duration outage) {
  Lock lock = enter();
  if (std::exchange(stopping_, true)) return;
  changed();
  parked_.notify_one();
  lock.unlock();
  thread_.join();
  lock.lock();
  // Closing a socket with unread bytes resets it, which would drop what it has yet to deliver.
  auto delivered = [&] {
    return std::ranges::all_of(links_, [](const auto& entry) { return entry.second->delivered(); });
  };
  // This waits whether or not a rail is known to be down, since silence takes a while to notice.
  const auto deadline = Clock::now() + outage + 1s;
  while (!delivered() && Clock::now() < deadline) drive(lock, delivered, 0s, 1ms);
}

}  // namespace hetccl
