// Two ends of a link, driven by the fuzzer's input, which says when bytes arrive, which rails
// break, and which frames are forged.
//
// Whatever happens, no memory may be touched after its call has ended, and every call must end by
// its deadline. If nothing was forged, every message must also be right, and only a group that was
// aborted may fail.
#include <fuzzer/FuzzedDataProvider.h>

#include <random>

#include "memory_stream.hpp"
#include "memory_verbs.hpp"
#include "process.hpp"
#include "verbs/writer.hpp"

static hetccl::Clock::time_point simulated;
hetccl::Clock::time_point std::chrono::steady_clock::now() noexcept { return simulated; }

namespace hetccl::fuzz {
namespace {

constexpr size_t kRails = 2, kStreams = 3, kMaxCalls = 16;  // A rail: control, and two stripes.
constexpr auto kTimeout = 1h;
constexpr std::array<size_t, 10> kSizes{
    0, 1, 100, 5000, kGrainBytes, kEagerBytes, kEagerBytes + 1, kPieceBytes, 300'001, 1'100'000};
constexpr std::array<size_t, 6> kPayloads{
    0, 1, sizeof(SignatureCounts), sizeof(Failure), sizeof(verbs::Grant), sizeof(verbs::Renewal)};

const std::string kNoise = [] {
  std::string noise(kSizes.back() + kMaxCalls, 0);
  std::ranges::generate(noise, std::minstd_rand());
  return noise;
}();

class Simulation {
 public:
  explicit Simulation(FuzzedDataProvider& input) : input_(input) {
    simulated = Clock::time_point(1h);
    forges_ = pick(2);
    checksums_ = pick(2);
    const bool has_rdma = pick(2);
    pairs_per_rail_ = 1 + pick(3);
    first_stream_rail_ = has_rdma ? kRails : 0;
    for (size_t rail = 0; rail < kRails; ++rail) make_connections(rail);
    for (size_t end : {0, 1}) {
      std::vector<RailStreams> rails;
      for (size_t rail = 0; rail < kRails; ++rail) rails.push_back(std::move(*pending_[rail][end]));
      ends_[end].peer.connect(std::move(rails), has_rdma ? writer(end) : nullptr, checksums_);
      if (pick(2)) ends_[end].peer.add_push_credit(kSizes[pick(kSizes.size())] + kPieceBytes);
    }
    pending_ = {};
  }

  void step() {
    const size_t end = pick(2), rail = pick(kRails);
    Process& process = ends_[end];
    Link& link = process.peer;
    auto wire = [&]() -> Wire& { return *wires_[rail][pick(kStreams)][end]; };
    // clang-format off
    switch (pick(forges_ ? 17 : 14)) {
      case 0: return plan(end);
      case 1: return process.submit_next();
      case 2: process.turn(honest_); return;
      case 3: run_round(); return;
      case 4: return wire().deliver(number());
      case 5: wire().slow ^= true; return;
      case 6: simulated += 1ms * pick(256); return;
      case 7: return reset(rail, pick(kStreams));
      case 8: return reconnect(rail, end);
      case 9: return link.broken() ? void() : link.set_tier(pick(first_stream_rail_ + kRails), pick(3));
      case 10: return abort(process, pick(Process::kGroups));
      case 11: return run_nic(pick(32), pick(4) == 1, honest_);
      case 12: return link.set_fault(rail, pick(2) ? "down" : "");
      case 13: return flip_bit(wire());
      case 14: return forge(link);
      case 15: return forge(wire());
      case 16: return corrupt(wire());
    }
    // clang-format on
  }

  void finish() {
    for (size_t rail = 0; rail < kRails; ++rail) {
      for (size_t end : {0, 1}) {
        if (pending_[rail][end]) reconnect(rail, end);
      }
      auto is_reset = [](const auto& ways) { return ways[0]->error; };
      if (std::ranges::any_of(wires_[rail], is_reset)) {
        reconnect(rail, 0);
        reconnect(rail, 1);
      }
    }
    for (Process& process : ends_) {
      while (!process.planned.empty()) process.submit_next();
    }
    settle();
    for (size_t id = 0; honest_ && id < Process::kGroups - 1; ++id) {
      for (Process& process : ends_) {
        assert(!process.peer.broken() && process.groups[id].idle());
        assert(aborted_[id] || !process.groups[id].failure());
      }
    }
    for (size_t left = kMaxCalls; !ends_[0].running.empty() || !ends_[1].running.empty(); --left) {
      assert(left);  // A collective's timeout starts with its turn.
      simulated += 2 * kTimeout;
      settle();
    }
  }

 private:
  size_t pick(size_t count) { return input_.ConsumeIntegralInRange<size_t>(0, count - 1); }

  // Returns a number, which is usually one that means something to the protocol.
  uint64_t number() {
    switch (pick(4)) {
      case 0:
        return pick(256);
      case 1:
        return kSizes[pick(kSizes.size())];
      case 2:
        return kGrainBytes * pick(40);
      default:
        return input_.ConsumeIntegral<uint64_t>();
    }
  }

  std::unique_ptr<Transport> writer(size_t end) {
    static char blocks[2][2][2 * verbs::kLandingBytes];
    auto& [in, out] = blocks[end];
    auto port = std::make_shared<verbs::Port>("", 1);
    const auto address = reinterpret_cast<uintptr_t>(in);
    port->register_memory({address, sizeof blocks[end], address, -1, verbs::RemoteAccess::key});
    if (pick(2)) port->register_memory({0, SIZE_MAX, 0, -1, verbs::RemoteAccess::key});
    auto bounce =
        std::make_shared<verbs::Bounce>(verbs::Blocks(in, sizeof in, verbs::kLandingBytes),
                                        verbs::Blocks(out, sizeof out, kPieceBytes));
    return std::make_unique<verbs::Writer>(std::vector(kRails, verbs::Route{port}), bounce, 4096,
                                           pairs_per_rail_);
  }

  void make_connections(size_t rail) {
    for (auto& ways : wires_[rail]) ways = {std::make_shared<Wire>(), std::make_shared<Wire>()};
    for (size_t end : {0, 1}) {
      RailStreams& streams = pending_[rail][end].emplace();
      for (auto& ways : wires_[rail]) {
        (streams.control ? streams.stripes.emplace_back() : streams.control) =
            std::make_unique<MemoryStream>(ways[1 - end], ways[end]);
      }
    }
  }

  void reset(size_t rail, size_t stream) {
    for (auto& wire : wires_[rail][stream]) wire->error = ECONNRESET;
  }

  // The two ends take the new connections at different times.
  void reconnect(size_t rail, size_t end) {
    if (!pending_[rail][0] && !pending_[rail][1]) make_connections(rail);
    auto streams = std::exchange(pending_[rail][end], std::nullopt);
    Link& link = ends_[end].peer;
    if (streams && !link.broken()) link.reconnect(first_stream_rail_ + rail, std::move(*streams));
  }

  void plan(uint32_t sender) {
    if (calls_ == kMaxCalls) return;
    const size_t group = pick(Process::kGroups), nbytes = kSizes[pick(kSizes.size())];
    const auto message = std::string_view(kNoise).substr(calls_++, nbytes);
    // With tag 0 the call is a collective, and has a consistency check.
    const uint32_t tag = pick(3);
    for (uint32_t rank : {0, 1}) {
      auto program = std::make_shared<Program>("", 0);
      program->add(Message{rank == sender, 1 - rank, 0, {kOutput, 0, nbytes}}, {});
      if (!tag) program->add(ConsistencyCheck{0}, {});
      Call call{group, std::make_shared<Operation>(), std::vector<char>(nbytes), message};
      if (rank == sender) std::ranges::copy(message, call.memory.begin());
      call.operation->program = program;
      call.operation->bases[kOutput] = call.memory.data();
      call.operation->timeout = kTimeout;
      if (tag) call.operation->envelope = Envelope{sender, 1 - sender, tag};
      ends_[rank].planned.push_back(std::move(call));
    }
  }

  void abort(Process& process, size_t group) {
    aborted_[group] = true;
    process.groups[group].fail({Cause::aborted});
    process.free_ended(honest_);
  }

  Frame forged() {
    honest_ = false;
    const uint64_t tag = pick(3), sequence = pick(4) | (tag ? kEnvelopeBit : 0);
    const Key key{pick(Process::kGroups + 1), 0, sequence, tag << 32};
    return {FrameType(pick(24)), 0, key, pick(2) ? 0 : Program("", 0).digest, number(), number()};
  }

  // Posts a forged frame in its proper place among the honest ones.
  void forge(Link& link) {
    const Frame frame = forged();
    std::string payload = input_.ConsumeBytesAsString(pick(64));
    payload.insert(0, 8 * pick(32), '\0');
    payload.resize(pick(2) ? kPayloads[pick(kPayloads.size())] : number() % (2 * kEagerBytes));
    link.post(frame, payload);
  }

  void forge(Wire& wire) {
    Frame frame = forged();
    frame.payload = number();
    frame.position = number();
    frame.received = number();
    const std::string payload(std::min<size_t>(frame.payload, kPieceBytes), 'x');
    frame.payload_crc = crc32c(payload.data(), payload.size());
    frame.header_crc = header_crc_of(frame);
    wire.bytes.append(bytes_of(&frame).data(), sizeof frame);
    wire.bytes.append(payload);
  }

  // With checksums this is an honest fault, after which every message must still be right.
  void flip_bit(Wire& wire) {
    const size_t at = wire.taken + number();
    if (checksums_ && at < wire.bytes.size()) wire.bytes[at] ^= 1 << pick(8);
  }

  void corrupt(Wire& wire) {
    honest_ = false;
    const size_t at = wire.taken + number();
    if (at < wire.bytes.size()) {
      wire.bytes[at] = pick(256);
    } else {
      wire.closed = true;
    }
  }

  bool run_round() {
    for (auto& rail : wires_) {
      for (auto& ways : rail) {
        for (auto& wire : ways) wire->deliver(wire->slow ? 0 : SIZE_MAX);
      }
    }
    for (size_t pair = 0; pair < queue_pairs(); ++pair) run_nic(pair, false, honest_);
    return ends_[0].turn(honest_) | ends_[1].turn(honest_);
  }

  void settle() {
    for (auto& rail : wires_) {
      for (auto& ways : rail) ways[0]->slow = ways[1]->slow = false;
    }
    for (int still = 0; still < 8; simulated += 300ms) still = run_round() ? 0 : still + 1;
  }

  FuzzedDataProvider& input_;
  Process ends_[2]{Process(0), Process(1)};
  // Each pair is indexed by the end that writes.
  std::array<std::shared_ptr<Wire>, 2> wires_[kRails][kStreams];
  std::array<std::array<std::optional<RailStreams>, 2>, kRails> pending_;
  size_t first_stream_rail_, pairs_per_rail_, calls_ = 0;
  bool forges_, checksums_, honest_ = true, aborted_[Process::kGroups]{};
};

}  // namespace
}  // namespace hetccl::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  hetccl::fuzz::Simulation simulation(input);
  while (input.remaining_bytes()) simulation.step();
  simulation.finish();
  return 0;
}
