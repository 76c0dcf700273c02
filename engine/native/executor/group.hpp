// One rank's side of a group: runs its operations, and fails them all together. Only the engine
// calls it, under its lock.
#pragma once

#include <list>
#include <unordered_map>

#include "executor/consistency_check.hpp"
#include "executor/envelope_counts.hpp"
#include "executor/flight_recorder.hpp"
#include "executor/operation.hpp"
#include "executor/shm_collectives.hpp"
#include "link/link.hpp"

namespace hetccl {

// The engine's services, which all the groups of a process share.
class EngineContext {
 public:
  virtual std::shared_ptr<Link> link(uint64_t process_id) = 0;
  // Has the link pumped in the next turn.
  virtual void schedule_pump(const std::shared_ptr<Link>& link) = 0;
  // Lets the stream of a failed operation run to its end.
  virtual void abandon(const FlagRange& flag_range) = 0;
  virtual Arena& arena() = 0;

 protected:
  ~EngineContext() = default;
};

// The membership of a group, and this rank's place in it.
struct GroupConfig {
  uint64_t id, epoch;
  uint32_t rank;
  std::vector<uint64_t> process_ids;  // These are indexed by rank.
  std::vector<uint32_t> island;
  Tree tree;
};

class Group {
 public:
  Group(EngineContext& context, GroupConfig config, std::unique_ptr<ShmSegment> shm);

  void submit(std::shared_ptr<Operation> operation);
  bool advance(Clock::time_point now);  // Returns false if nothing could be done.
  bool retire();                        // Completes the operations that have nothing left to do.

  void handle(uint64_t process_id, LinkEvent& event, Clock::time_point now);
  // Does nothing if the link's peer is not in this group.
  void add_link(const std::shared_ptr<Link>& link);
  void report_unreachable(uint64_t process_id, const Detail& why);

  // Ends every operation, now and later, and tells the other ranks. Only the first call counts.
  void fail(Failure why);
  void close();

  const GroupConfig& config() const { return config_; }
  const std::optional<Failure>& failure() const { return failure_; }
  bool has_failed() const { return has_failed_; }  // This alone needs no lock.
  FlightRecorder::Snapshot snapshot() const;
  ShmSegment* shm() const { return shm_.get(); }
  bool idle() const { return operations_.empty(); }
  bool polls_flags() const;
  // Whether the latest operation is a collective on a device.
  bool ends_on_stream() const;
  // Whether the link to that rank reaches this rank's device memory.
  bool direct(uint32_t rank) const;
  bool needs_network() const { return !shm_is_group_ || messages_ > 0; }

 private:
  using Progress = ShmSegment::Progress;

  // Makes the operation runnable, and starts its timeout.
  void admit(std::shared_ptr<Operation> operation, Clock::time_point now);
  void check_progress(Operation& operation, Clock::time_point now);  // May set `local_failure_`.
  void check_parked(Clock::time_point now);
  bool is_flushed(Operation& operation) const;
  bool start(Operation& operation);
  bool run(const std::shared_ptr<Operation>& operation);
  void begin(const std::shared_ptr<Operation>& operation, uint32_t step);
  Progress poll(Operation& operation, Operation::Active& entry);
  Progress convert(const Convert& step, Operation& operation, Operation::Active& entry);
  std::optional<uint32_t> find_sender(uint32_t tag);
  void end(Operation& operation, Operation::State state);
  void on_control(uint32_t from, const Frame& frame, const std::string& payload);

  std::vector<FlightRecorder::Open> describe_open() const;
  std::vector<uint32_t> awaited(const Operation& operation) const;
  std::optional<Failure> check_departures(const Operation& operation, Clock::time_point now) const;
  std::optional<Failure> check_deadline(Operation& operation, Clock::time_point now);
  Failure make_failure(Cause cause, const Operation* operation,
                       const Suspects& suspects = {}) const;

  void on_remote_failure(const Failure& why, uint32_t from);
  bool can_still_finish(Clock::time_point now) const;

  Link& link(uint32_t rank);
  void post(uint32_t rank, FrameType type, ConsistencyChecker::Id id,
            std::span<const char> payload = {});

  EngineContext& context_;
  GroupConfig config_;
  std::unique_ptr<ShmSegment> shm_;
  // If the segment holds the whole group, the consistency checks run on it.
  bool shm_is_group_;
  ConsistencyChecker checker_;
  FlightRecorder recorder_;
  std::unordered_map<uint64_t, uint32_t> ranks_;  // The key is the process id.
  std::map<uint32_t, std::shared_ptr<Link>> links_;
  std::map<uint32_t, std::pair<Cause, Detail>> departed_;
  OperationList operations_, queued_;
  // The operations that each turn looks at: all but the parked ones. A user may have thousands of
  // sends and receives open, and a turn must not take longer for those that are only waiting.
  std::vector<Operation*> polled_;
  // Whether a serialized operation is running. Later ones wait in `queued_`.
  bool serial_running_ = false;
  Clock::time_point last_sweep_, next_parked_check_;
  uint64_t next_sequence_ = 0;
  EnvelopeCounts envelope_counts_;
  size_t messages_ = 0;
  uint32_t last_sender_ = 0;
  std::optional<Failure> failure_;
  std::atomic<bool> has_failed_ = false;
  // A failure that this rank has found. It takes effect after the current step.
  std::optional<Failure> local_failure_;
  // A failure that another rank has reported. It takes effect once nothing can finish.
  std::optional<Failure> remote_failure_;
};

}  // namespace hetccl
