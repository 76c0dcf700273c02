// The Python module. engine/_native.pyi states its types.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/binding.hpp"
#include "executor/engine.hpp"

using namespace hetccl;

namespace {

using After = const std::vector<uint32_t>&;
using RegionTuple = std::tuple<uint8_t, size_t, size_t>;
using CellTuple = std::pair<uint32_t, uint32_t>;
using TakeTuple = std::pair<RegionTuple, std::vector<std::variant<CellTuple, RegionTuple>>>;
using PhaseTuple =
    std::tuple<std::vector<std::pair<uint32_t, RegionTuple>>, std::vector<TakeTuple>, Reduction>;
using FlagRangeTuple = std::tuple<uintptr_t, uintptr_t, uintptr_t, uint64_t, uint64_t>;
using EnvelopeTuple = std::tuple<uint32_t, uint32_t, uint32_t>;

Region region(const RegionTuple& tuple) {
  auto [space, offset, nbytes] = tuple;
  return {static_cast<Space>(space), offset, nbytes};
}

ShmCollective::Phase phase(const PhaseTuple& tuple) {
  const auto& [puts, takes, how] = tuple;
  ShmCollective::Phase made{.how = how};
  for (const auto& [lane, src] : puts) made.puts.emplace_back(lane, region(src));
  for (const auto& [dst, sources] : takes) {
    auto& into = made.takes.emplace_back(ShmCollective::Take{region(dst)}).sources;
    for (const auto& source : sources) {
      if (const auto* cell = std::get_if<CellTuple>(&source)) {
        into.emplace_back(ShmCollective::Cell{cell->first, cell->second});
      } else {
        into.emplace_back(region(std::get<RegionTuple>(source)));
      }
    }
  }
  return made;
}

Clock::duration duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

nb::bytes bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

template <size_t N>
std::vector<uint32_t> list(const BoundedList<uint32_t, N>& ranks) {
  return {ranks.items().begin(), ranks.items().end()};
}

void bind_kernels(nb::module_& m) {
  nb::enum_<Type>(m, "KernelType")
      .value("int8", Type::int8)
      .value("uint8", Type::uint8)
      .value("int16", Type::int16)
      .value("uint16", Type::uint16)
      .value("int32", Type::int32)
      .value("uint32", Type::uint32)
      .value("int64", Type::int64)
      .value("uint64", Type::uint64)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("float32", Type::float32)
      .value("float64", Type::float64)
      .value("complex64", Type::complex64)
      .value("complex128", Type::complex128);
  nb::enum_<Op>(m, "KernelOp")
      .value("sum", Op::sum)
      .value("prod", Op::prod)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("band", Op::band)
      .value("bor", Op::bor)
      .value("bxor", Op::bxor);
  nb::enum_<Compression>(m, "KernelCompression")
      .value("bf16", Compression::bf16)
      .value("int8", Compression::int8);
  nb::class_<Reduction>(m, "KernelReduction").def(nb::init<Type, Op, double>());
  m.def("reduce", [](const Reduction& how, uintptr_t dst, const std::vector<uintptr_t>& addresses,
                     size_t nbytes, bool baseline) {
    std::vector<const void*> sources;
    for (uintptr_t address : addresses) sources.push_back(at(address));
    const auto kernel = baseline ? reduce_baseline : reduce;
    kernel(how, at(dst), sources.data(), sources.size(), nbytes);
  });
}

// A copy of a device's program, with another size for each message in turn. A message without data
// states that size instead. Any other is left out if its size is 0.
Handle<Program> resized(const Handle<Program>& original, const std::vector<uint64_t>& sizes) {
  auto program = std::make_shared<Program>(*original.value);
  size_t next = 0;
  for (Program::Step& step : program->steps) {
    auto* message = std::get_if<Message>(&step.action);
    if (!message) continue;
    const uint64_t size = sizes.at(next++);
    if (!message->region.nbytes) {
      message->claim = size;
    } else if (size > message->region.nbytes) {
      throw nb::value_error("a message cannot grow");
    } else if (size) {
      message->region.nbytes = size;
    } else {
      step.action = AwaitDevice{0};  // The message waited for this value anyway.
    }
  }
  return {program};
}

void bind_program(nb::module_& m) {
  using Self = Handle<Program>;
  nb::class_<Self>(m, "Program")
      .def("__init__",
           [](Self* self, std::string_view signature, size_t scratch_bytes) {
             new (self) Self{std::make_shared<Program>(signature, scratch_bytes)};
           })
      .def("resized", resized)
      .def("add_message",
           [](Self& self, bool sends, uint32_t peer, uint32_t tag, RegionTuple where,
              uint64_t claim, After after) {
             return self->add(Message{sends, peer, tag, region(where), claim}, after);
           })
      .def("add_combine",
           [](Self& self, RegionTuple dst, const std::vector<RegionTuple>& sources, Reduction how,
              After after) {
             Combine step{region(dst), {}, how};
             for (const RegionTuple& source : sources) step.sources.push_back(region(source));
             return self->add(std::move(step), after);
           })
      .def("add_convert",
           [](Self& self, bool encodes, RegionTuple plain, RegionTuple encoded,
              Compression compression, Type type, After after) {
             const Convert step{encodes, region(plain), region(encoded), {compression, type}};
             return self->add(step, after);
           })
      .def("add_shm_collective",
           [](Self& self, bool pairwise, const std::vector<PhaseTuple>& phases, After after) {
             ShmCollective step{pairwise};
             for (const PhaseTuple& each : phases) step.phases.push_back(phase(each));
             return self->add(std::move(step), after);
           })
      .def("add_consistency_check",
           [](Self& self, uint32_t round, After after) {
             return self->add(ConsistencyCheck{round}, after);
           })
      .def("add_probe", [](Self& self, RegionTuple sender,
                           After after) { return self->add(SenderProbe{region(sender)}, after); })
      .def("add_await", [](Self& self, uint64_t value,
                           After after) { return self->add(AwaitDevice{value}, after); })
      .def("add_release", [](Self& self, uint64_t value, After after) {
        return self->add(ReleaseDevice{value}, after);
      });
}

void bind_failure(nb::module_& m) {
  nb::enum_<Cause>(m, "Cause")
      .value("deadline", Cause::deadline)
      .value("mismatch", Cause::mismatch)
      .value("claim", Cause::claim)
      .value("died", Cause::died)
      .value("left", Cause::left)
      .value("aborted", Cause::aborted)
      .value("vendor", Cause::vendor);
  nb::class_<Failure>(m, "Failure")
      .def_ro("cause", &Failure::cause)
      .def_ro("reporter", &Failure::reporter)
      .def_ro("offered", &Failure::offered)
      .def_ro("expected", &Failure::expected)
      .def_prop_ro("suspects", [](const Failure& self) { return list(self.suspects); })
      .def_prop_ro("signature", [](const Failure& self) { return bytes(self.signature.view()); })
      .def_prop_ro("detail", [](const Failure& self) { return bytes(self.detail.view()); })
      .def_prop_ro("callers", [](const Failure& self) {
        nb::list by_signature;
        for (const SignatureCounts::Callers& callers : self.signatures.by_signature.items()) {
          by_signature.append(
              nb::make_tuple(bytes(callers.signature.view()), callers.count, list(callers.ranks)));
        }
        return by_signature;
      });
}

void raise_os_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

struct GroupHandle {
  Engine* engine;
  std::shared_ptr<Group> group;
  Clock::duration timeout;
};

struct OperationHandle {
  Engine* engine;
  std::shared_ptr<Operation> operation;
};

std::shared_ptr<Operation> make(const GroupHandle& self, const Handle<Program>& program,
                                uintptr_t input, uintptr_t output,
                                const std::optional<EnvelopeTuple>& envelope) {
  auto operation = std::make_shared<Operation>();
  operation->program = program.value;
  operation->bases = {at(input), at(output)};
  operation->timeout = self.timeout;
  if (envelope) {
    auto [sender, receiver, tag] = *envelope;
    operation->envelope = Envelope{sender, receiver, tag};
  }
  return operation;
}

std::optional<OperationHandle> run(GroupHandle& self, const Handle<Program>& program,
                                   uintptr_t input, uintptr_t output,
                                   std::optional<EnvelopeTuple> envelope, double seconds) {
  auto operation = make(self, program, input, output, envelope);
  self.engine->run(*self.group, operation, duration(seconds));
  if (operation->state == Operation::kDone) return std::nullopt;
  return OperationHandle{self.engine, operation};
}

OperationHandle submit(GroupHandle& self, const Handle<Program>& program, uintptr_t input,
                       uintptr_t output, std::optional<EnvelopeTuple> envelope,
                       std::optional<FlagRangeTuple> flag_range, bool will_wait) {
  auto operation = make(self, program, input, output, envelope);
  if (flag_range) {
    auto [device, host, staging, base, span] = *flag_range;
    operation->flag_range = FlagRange{at<Flag>(device), at<Flag>(host), base, span};
    operation->bases[kStaging] = at(staging);
  }
  self.engine->submit(*self.group, operation, will_wait);
  return {self.engine, operation};
}

void bind_engine(nb::module_& m) {
  nb::class_<OperationHandle>(m, "Operation")
      .def(
          "wait",
          [](OperationHandle& self, double seconds) {
            return self.engine->wait(*self.operation, duration(seconds));
          },
          Unlocked())
      .def_prop_ro(
          "ended",
          [](OperationHandle& self) { return self.operation->state != Operation::kRunning; })
      .def_prop_ro("failed", [](OperationHandle& self) {
        return self.operation->state == Operation::kFailed;
      });

  nb::class_<GroupHandle>(m, "Group")
      .def("submit", submit, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), Unlocked())
      .def("run", run, Unlocked())
      .def(
          "fail",
          [](GroupHandle& self, Cause cause, std::string_view detail) {
            Failure why{cause, self.group->config().rank};
            why.detail = Detail(detail);
            self.engine->fail(*self.group, why);
          },
          Unlocked())
      .def(
          "report_unreachable",
          [](GroupHandle& self, uint32_t rank, std::string_view detail) {
            self.engine->report_unreachable(*self.group, rank, Detail(detail));
          },
          Unlocked())
      .def(
          "failure", [](GroupHandle& self) { return self.engine->failure(*self.group); },
          Unlocked())
      .def_prop_ro("failed", [](GroupHandle& self) { return self.group->has_failed(); })
      .def(
          "snapshot", [](GroupHandle& self) { return self.engine->snapshot(*self.group); },
          Unlocked())
      .def("set_timeout",
           [](GroupHandle& self, double seconds) { self.timeout = duration(seconds); })
      .def(
          "direct",
          [](GroupHandle& self, uint32_t rank) { return self.engine->direct(*self.group, rank); },
          Unlocked())
      .def("close", [](GroupHandle& self) { self.engine->close(*self.group); }, Unlocked());

  // An engine is never freed: a forked child has a copy of it, without its thread.
  nb::class_<Engine>(m, "Engine")
      .def_static(
          "start",
          [](uint64_t process_id, size_t arena_bytes, size_t scratch_bytes) {
            return new Engine(process_id, arena_bytes, scratch_bytes);
          },
          nb::rv_policy::reference)
      .def(
          "stop", [](Engine& self, double outage) { self.stop(duration(outage)); }, "outage"_a = 0,
          Unlocked())
      .def(
          "open",
          [](Engine& self, uint64_t id, uint64_t epoch, uint32_t rank,
             std::vector<uint64_t> process_ids, std::vector<uint32_t> island,
             std::optional<uint32_t> parent, bool is_root, std::vector<uint32_t> children,
             int shm_fd, size_t slot_bytes, double timeout) {
            GroupConfig config{.id = id,
                               .epoch = epoch,
                               .rank = rank,
                               .process_ids = process_ids,
                               .island = island,
                               .tree = {parent, is_root, children}};
            auto shm = shm_fd < 0 ? std::nullopt : std::optional(ShmFile{shm_fd, slot_bytes});
            return GroupHandle{&self, self.open(std::move(config), shm), duration(timeout)};
          },
          nb::arg("id"), nb::arg("epoch"), nb::arg("rank"), nb::arg("process_ids"),
          nb::arg("island"), nb::arg("parent").none(), nb::arg("is_root"), nb::arg("children"),
          nb::arg("shm_fd"), nb::arg("slot_bytes"), nb::arg("timeout"), Unlocked());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // A script may end without closing its groups.
  nb::register_exception_translator(raise_os_error);
  bind_kernels(m);
  bind_program(m);
  bind_failure(m);
  bind_flight_recorder(m);
  bind_engine(m);
  bind_calls(m);
  bind_array_signature(m);
  bind_links(m);
  m.def("shm_bytes", ShmSegment::bytes_for);
  nb::class_<Flag>(m, "Flag")
      .def_static("at", at<Flag>, nb::rv_policy::reference)
      .def_prop_rw(
          "value", [](const Flag& self) { return self.load(std::memory_order_acquire); },
          [](Flag& self, uint64_t value) { self.store(value, std::memory_order_release); });
  m.def("flag_token", [](uintptr_t flag) { return flag_token(at<Flag>(flag)); });
  m.def("start_callback_thread", [](uintptr_t set_device, int device, uintptr_t run_next) {
    using Function = int (*)(int);
    return start_callback_thread(reinterpret_cast<Function>(set_device), device,
                                 reinterpret_cast<Function>(run_next));
  });
  m.attr("WAIT_FOR_FLAG") = reinterpret_cast<uintptr_t>(&wait_for_flag);
  m.attr("WRITE_FLAG") = reinterpret_cast<uintptr_t>(&write_flag);
}
