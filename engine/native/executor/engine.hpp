// The progress loop of one process.
//
// A thread that waits for an operation runs the loop itself, so a blocking call involves no other
// thread. The progress thread runs it the rest of the time. Neither ever calls a device runtime.
#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>

#include "executor/group.hpp"

namespace hetccl {

struct ShmFile {
  int fd;
  size_t slot_bytes;
};

// Owns a process's groups, links and scratch memory, and drives them all under one lock.
class Engine final : EngineContext {
 public:
  Engine(uint64_t process_id, size_t arena_bytes, size_t scratch_bytes);
  ~Engine() { stop(); }

  // Connects a link. There must be none to that process yet, not even one that is breaking.
  std::weak_ptr<Link> attach(uint64_t process_id, std::vector<RailStreams> rails,
                             std::unique_ptr<Transport> transport, bool checksums);
  bool attached(uint64_t process_id);
  bool connected(uint64_t process_id);
  // These do nothing once the link has broken.
  void with_link(const std::weak_ptr<Link>& link, const std::function<void(Link&)>& look);
  void change_link(const std::weak_ptr<Link>& link, const std::function<void(Link&)>& change);

  // A note is a message from one rank's Python to another's. An empty note says that a link or one
  // of its rails has changed state.
  using Notes = std::vector<std::pair<uint64_t, std::string>>;
  void send_note(uint64_t process_id, std::string_view note);
  // The descriptor is readable while there are notes to fetch.
  int notes_fd() const { return notes_bell_; }
  Notes take_notes();

  bool direct(const Group& group, uint32_t rank);

  std::shared_ptr<Group> open(GroupConfig config, std::optional<ShmFile> shm);
  void fail(Group& group, const Failure& why);
  // Reports that a rank could not be dialled.
  void report_unreachable(Group& group, uint32_t rank, const Detail& why);
  std::optional<Failure> failure(const Group& group);
  FlightRecorder::Snapshot snapshot(const Group& group);
  void close(Group& group);

  // With `will_wait`, the caller promises to call `wait` at once, and no thread is woken.
  void submit(Group& group, std::shared_ptr<Operation> operation, bool will_wait);
  // Returns false if the operation is still running.
  bool wait(const Operation& operation, Clock::duration max_wait);
  // Submits and then waits.
  void run(Group& group, const std::shared_ptr<Operation>& operation, Clock::duration max_wait);

  // Waits until the last frames are delivered, for at most `outage` and a second.
  void stop(Clock::duration outage = {});

 private:
  using Lock = std::unique_lock<std::mutex>;
  static constexpr auto kStallCheck = 2ms;

  std::shared_ptr<Link> link(uint64_t process_id) override;
  void schedule_pump(const std::shared_ptr<Link>& link) override;
  void abandon(const FlagRange& flag_range) override { abandoned_.push_back(flag_range); }
  Arena& arena() override { return arena_; }

  Lock enter();
  void admit(Group& group, std::shared_ptr<Operation> operation);
  bool wait(Lock& lock, const Operation& operation, Clock::duration max_wait);
  void serve();
  template <class Done>
  Clock::time_point drive(Lock& lock, Done done, Clock::duration spin, Clock::duration max_wait);
  bool turn(Clock::time_point now);
  void poll_descriptors();
  void watch(int fd, uint32_t events);
  void rewatch(const std::shared_ptr<Link>& link);
  void run_link_timers(Clock::time_point now);
  void forward_notes(Link& link);
  bool pump_links(Clock::time_point now);
  void sleep(Lock& lock, Clock::duration idle, Clock::time_point until);
  void changed();
  bool has_work() const { return !active_.empty() || !abandoned_.empty() || !busy_.empty(); }
  bool polls_flags() const { return std::ranges::any_of(active_, &Group::polls_flags); }
  Group* find(const Key& key) const;

  uint64_t process_id_;
  Arena arena_;
  Doorbell bell_;
  Descriptor epoll_, notes_bell_;
  Notes notes_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_;
  std::vector<Group*> active_;
  std::map<uint64_t, std::shared_ptr<Link>> links_;
  std::map<int, std::pair<Link*, Watched*>> watched_;
  std::vector<std::pair<Link*, Polled*>> polled_;
  std::set<std::shared_ptr<Link>> busy_;       // These are pumped in the next turn.
  std::set<std::shared_ptr<Link>> may_stall_;  // These are pumped at the next stall check.
  std::vector<FlagRange> abandoned_;

  std::mutex mutex_;
  // The number of threads that want the lock. A spinning thread yields it to them.
  std::atomic<int> entering_ = 0;
  std::condition_variable parked_, behind_sleeper_;
  int waiters_ = 0;
  Clock::time_point last_waiter_, last_poll_, last_stall_check_, last_liveness_check_;
  bool has_sleeper_ = false, rung_ = false, stopping_ = false;
  std::thread thread_;
};

}  // namespace hetccl
