#include "executor/group.hpp"

namespace hetccl {
namespace {

constexpr size_t kBytesPerTurn = 1 << 20;
// The interval between polls of collectives that are behind earlier work on their stream. A device
// may have hundreds of them.
constexpr auto kSweep = 1ms;
// Each open operation adds this to the interval between checks of the parked ones.
constexpr auto kCheckPerOperation = 2us;

}  // namespace

Group::Group(EngineContext& context, GroupConfig config, std::unique_ptr<ShmSegment> shm)
    : context_(context),
      config_(std::move(config)),
      shm_(std::move(shm)),
      shm_is_group_(shm_ && config_.island.size() == config_.process_ids.size()),
      checker_(config_.rank, config_.tree,
               [this](uint32_t rank, FrameType type, ConsistencyChecker::Id id,
                      const SignatureCounts* signatures) {
                 post(rank, type, id, bytes_of(signatures));
               }) {
  for (uint32_t rank = 0; rank < config_.process_ids.size(); ++rank)
    ranks_[config_.process_ids[rank]] = rank;
}

void Group::submit(std::shared_ptr<Operation> operation) {
  const auto& envelope = operation->envelope;
  if (envelope) {
    operation->sequence = kEnvelopeBit | envelope_counts_.increment(*envelope);
  } else {
    operation->sequence = next_sequence_++;
  }
  if (failure_) return end(*operation, Operation::kFailed);
  const auto now = Clock::now();
  operation->submitted = now;
  if (operation->program->scratch_bytes) operation->scratch_ticket = context_.arena().ticket();
  if (operation->is_serialized() && std::exchange(serial_running_, true)) {
    queued_.push_back(std::move(operation));
  } else {
    admit(std::move(operation), now);
  }
}

void Group::admit(std::shared_ptr<Operation> operation, Clock::time_point now) {
  operation->last_progress = now;
  operation->deadline = now + operation->timeout;
  polled_.push_back(operation.get());
  operations_.push_back(std::move(operation));
  polled_.back()->position = std::prev(operations_.end());
}

bool Group::advance(Clock::time_point now) {
  bool moved = false;
  const bool sweeps = now > last_sweep_ + kSweep;
  if (sweeps) last_sweep_ = now;
  for (Operation* operation : polled_) {
    if (!sweeps && operation->is_behind_earlier_work()) continue;
    if ((operation->started || start(*operation)) && run(*operation->position)) {
      operation->last_progress = now;
      moved = true;
    } else {
      check_progress(*operation, now);
      operation->is_parked = operation->waits_only_for_link();
    }
    if (local_failure_) break;
  }
  std::erase_if(polled_, [](const Operation* operation) { return operation->is_parked; });
  if (polled_.size() < operations_.size() && now > next_parked_check_) check_parked(now);
  if (local_failure_) {
    fail(*std::exchange(local_failure_, std::nullopt));
    return true;
  }
  if (!remote_failure_ || moved || can_still_finish(now)) return moved;
  fail(*remote_failure_);
  return true;
}

void Group::check_progress(Operation& operation, Clock::time_point now) {
  if (!local_failure_) local_failure_ = check_departures(operation, now);
  if (!local_failure_) local_failure_ = check_deadline(operation, now);
}

void Group::check_parked(Clock::time_point now) {
  next_parked_check_ = now + kSweep + kCheckPerOperation * operations_.size();
  for (const auto& operation : operations_) {
    if (operation->is_parked) check_progress(*operation, now);
  }
}

bool Group::start(Operation& operation) {
  const Program& program = *operation.program;
  if (program.scratch_bytes) {
    operation.bases[kScratch] =
        context_.arena().take(operation.scratch_ticket, program.scratch_bytes);
    if (!operation.bases[kScratch]) return false;
  }
  operation.unfinished = program.steps.size();
  operation.waits.reserve(program.steps.size());
  for (const Program::Step& step : program.steps) {
    if (!step.waits) operation.ready.push_back(operation.waits.size());
    operation.waits.push_back(step.waits);
  }
  operation.started = true;
  return true;
}

bool Group::run(const std::shared_ptr<Operation>& operation) {
  bool moved = !operation->ready.empty();
  for (uint32_t step : operation->ready) begin(operation, step);
  operation->ready.clear();
  for (auto entry = operation->active.begin(); entry != operation->active.end();) {
    const Progress progress = poll(*operation, *entry);
    moved |= progress == Progress::moved || progress == Progress::done;
    if (progress == Progress::done) {
      operation->finish(entry->step);
      entry = operation->active.erase(entry);
    } else {
      ++entry;
    }
  }
  return moved;
}

void Group::begin(const std::shared_ptr<Operation>& operation, uint32_t step) {
  const Program& program = *operation->program;
  if (const auto* message = std::get_if<Message>(&program.steps[step].action)) {
    const uint64_t tag = operation->envelope ? uint64_t{operation->envelope->tag} << 32 : 0;
    Transfer transfer{.key = {config_.id, config_.epoch, operation->sequence, tag | message->tag},
                      .digest = program.digest,
                      .claim = message->claim,
                      .data = message->region.in(operation->bases),
                      .nbytes = message->region.nbytes,
                      .operation = operation,
                      .step = step};
    Link& peer = link(message->peer);
    ++messages_;
    if (message->sends) {
      peer.send(std::move(transfer));
    } else {
      peer.recv(std::move(transfer));
    }
    return;
  }
  if (const auto* check = std::get_if<ConsistencyCheck>(&program.steps[step].action)) {
    checker_.enter({operation->sequence, check->round}, program.signature);
  }
  operation->active.push_back({step});
}

Group::Progress Group::poll(Operation& operation, Operation::Active& entry) {
  const Action& action = operation.action(entry);
  auto fail_with_mismatch = [&](const SignatureCounts& signatures) {
    local_failure_ = make_failure(Cause::mismatch, &operation);
    local_failure_->signatures = signatures;
  };
  if (const auto* collective = std::get_if<ShmCollective>(&action)) {
    const Progress progress = shm_->advance(*collective, *operation.program, operation.bases);
    // One island sees only part of the group, so it leaves naming the odd rank to the consistency
    // check.
    if (progress == Progress::mismatch && shm_is_group_) fail_with_mismatch(shm_->signatures());
    return progress;
  }
  if (const auto* check = std::get_if<ConsistencyCheck>(&action)) {
    const ConsistencyChecker::Id id{operation.sequence, check->round};
    const ConsistencyChecker::Result result = checker_.poll(id);
    if (result == ConsistencyChecker::Result::mismatch) fail_with_mismatch(checker_.signatures(id));
    return result == ConsistencyChecker::Result::passed ? Progress::done : Progress::waiting;
  }
  if (const auto* await = std::get_if<AwaitDevice>(&action)) {
    if (!operation.flag_range->reached(await->value)) return Progress::waiting;
    FlightRecorder::note_flag_written(operation, await->value);
    return Progress::done;
  }
  if (const auto* release = std::get_if<ReleaseDevice>(&action)) {
    operation.flag_range->release(release->value);
    return Progress::done;
  }
  if (const auto* probe = std::get_if<SenderProbe>(&action)) {
    const auto sender = find_sender(operation.envelope->tag);
    if (sender) std::memcpy(probe->sender.in(operation.bases), &*sender, sizeof *sender);
    return sender ? Progress::done : Progress::waiting;
  }
  if (const auto* step = std::get_if<Convert>(&action)) return convert(*step, operation, entry);
  const auto& local = std::get<Combine>(action);
  std::vector<const void*> sources;
  for (const Region& source : local.sources)
    sources.push_back(source.in(operation.bases) + entry.done);
  const size_t nbytes = std::min(kBytesPerTurn, local.dst.nbytes - entry.done);
  combine(local.how, local.dst.in(operation.bases) + entry.done, sources, nbytes,
          local.dst.outgrows_cache());
  entry.done += nbytes;
  return entry.done == local.dst.nbytes ? Progress::done : Progress::moved;
}

Group::Progress Group::convert(const Convert& step, Operation& operation,
                               Operation::Active& entry) {
  const Codec& codec = step.codec;
  const size_t nbytes = std::min(kBytesPerTurn, step.plain.nbytes - entry.done);
  const size_t first = entry.done / codec.element_bytes(), count = nbytes / codec.element_bytes();
  char* plain = step.plain.in(operation.bases) + entry.done;
  char* encoded = step.encoded.in(operation.bases) + codec.encoded_bytes(first);
  if (step.encodes) {
    uint64_t seed = 0;  // It differs for every call, rank and place, and is the same in every run.
    for (uint64_t part : {operation.sequence, uint64_t{config_.rank}, uint64_t{entry.step}, first})
      seed = (seed + part) * 0x9e3779b97f4a7c15 + 1;
    encode(codec, encoded, plain, count, seed);
  } else {
    decode(codec, plain, encoded, count);
  }
  entry.done += nbytes;
  return entry.done == step.plain.nbytes ? Progress::done : Progress::moved;
}

// Senders take turns, so that a busy one cannot starve the rest.
std::optional<uint32_t> Group::find_sender(uint32_t tag) {
  auto entry = links_.upper_bound(last_sender_);
  for (size_t left = links_.size(); left; --left, ++entry) {
    if (entry == links_.end()) entry = links_.begin();
    const uint64_t sequence =
        kEnvelopeBit | envelope_counts_.count({entry->first, config_.rank, tag});
    if (entry->second->offers({config_.id, config_.epoch, sequence, uint64_t{tag} << 32})) {
      last_sender_ = entry->first;
      return last_sender_;
    }
  }
  return std::nullopt;
}

// An operation's last frames must be on their way first, since its caller may exit at once. It
// does not wait for frames that others post later.
bool Group::is_flushed(Operation& operation) const {
  if (!operation.unflushed.empty()) {
    std::erase_if(operation.unflushed,
                  [](const auto& entry) { return entry.first->flushed(entry.second); });
    return operation.unflushed.empty();
  }
  const auto& ends = operation.envelope;  // A send or a receive uses one link only.
  for (const auto& [rank, peer] : links_) {
    const bool is_used = !ends || rank == ends->sender || rank == ends->receiver;
    if (is_used && !peer->flushed(peer->posted()))
      operation.unflushed.emplace_back(peer.get(), peer->posted());
  }
  return operation.unflushed.empty();
}

bool Group::retire() {
  const size_t retired = std::erase_if(polled_, [&](Operation* operation) {
    if (!operation->started || operation->unfinished || !is_flushed(*operation)) return false;
    if (operation->is_serialized()) serial_running_ = false;
    end(*operation, Operation::kDone);
    operations_.erase(operation->position);
    return true;
  });
  if (!queued_.empty() && !std::exchange(serial_running_, true)) {
    admit(std::move(queued_.front()), Clock::now());
    queued_.pop_front();
  }
  if (remote_failure_ && idle()) fail(*remote_failure_);
  return retired > 0;
}

void Group::end(Operation& operation, Operation::State state) {
  if (operation.scratch_ticket)
    context_.arena().give_back(operation.scratch_ticket, operation.bases[kScratch]);
  if (operation.flag_range && state == Operation::kFailed) context_.abandon(*operation.flag_range);
  if (state == Operation::kDone) {
    recorder_.finish(operation);
  } else {
    recorder_.count_failure(operation);
  }
  operation.state.store(state, std::memory_order_release);
}

void Group::handle(uint64_t process_id, LinkEvent& event, Clock::time_point now) {
  auto from = ranks_.find(process_id);
  if (failure_ || from == ranks_.end()) return;
  if (event.kind == LinkEvent::control) return on_control(from->second, event.frame, event.payload);
  Operation& operation = *event.transfer.operation;
  if (event.kind == LinkEvent::done) {
    --messages_;
    operation.last_progress = now;
    operation.finish(event.transfer.step);
    if (std::exchange(operation.is_parked, false)) polled_.push_back(&operation);
  } else if (operation.envelope || event.frame.digest == event.transfer.digest) {
    // Collectives with different signatures are left to the consistency check, which can name the
    // odd rank.
    Failure why = make_failure(Cause::claim, &operation, {1, {from->second}});
    why.offered = event.frame.claim;
    why.expected = event.transfer.claim;
    fail(why);
  }
}

void Group::on_control(uint32_t from, const Frame& frame, const std::string& payload) {
  const ConsistencyChecker::Id id{frame.key.sequence, frame.key.tag};
  if (frame.type == FrameType::check_passed) {
    checker_.on_passed(id, from);
  } else if (frame.type == FrameType::goodbye) {
    departed_[from] = {Cause::left, {}};
    next_parked_check_ = {};
  } else if (frame.type == FrameType::check_report) {
    if (auto signatures = parse<SignatureCounts>(payload))
      checker_.on_report(id, from, *signatures);
  } else if (frame.type == FrameType::check_timeout) {
    const Suspects suspects = checker_.find_missing(id, from);
    if (suspects.size)
      fail(make_failure(Cause::deadline, idle() ? nullptr : &*operations_.front(), suspects));
  } else if (auto why = parse<Failure>(payload); why && why->cause <= Cause::vendor) {
    on_remote_failure(*why, from);
  }
}

void Group::add_link(const std::shared_ptr<Link>& peer) {
  if (auto rank = ranks_.find(peer->process_id()); rank != ranks_.end())
    links_.emplace(rank->second, peer);
}

bool Group::polls_flags() const {
  return std::ranges::any_of(polled_,
                             [](const Operation* each) { return each->flag_range.has_value(); });
}

bool Group::ends_on_stream() const {
  return !idle() && operations_.back()->flag_range && !operations_.back()->envelope;
}

bool Group::direct(uint32_t rank) const {
  const auto peer = links_.find(rank);
  return peer != links_.end() && peer->second->direct();
}

Link& Group::link(uint32_t rank) {
  auto& peer = links_[rank];
  if (!peer) peer = context_.link(config_.process_ids.at(rank));
  context_.schedule_pump(peer);
  return *peer;
}

void Group::post(uint32_t rank, FrameType type, ConsistencyChecker::Id id,
                 std::span<const char> payload) {
  link(rank).post({type, 0, {config_.id, config_.epoch, id.first, id.second}}, payload);
}

}  // namespace hetccl
