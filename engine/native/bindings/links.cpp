// The part of the Python module that makes links and manages their rails.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/binding.hpp"
#include "executor/engine.hpp"
#include "streams/pipe.hpp"
#include "streams/socket.hpp"

namespace hetccl {
namespace {

using StreamTuple = std::tuple<int, int, bool>;
using RailTuple = std::tuple<StreamTuple, std::optional<StreamTuple>, std::vector<StreamTuple>>;

std::unique_ptr<Stream> stream(const StreamTuple& tuple) {
  auto [socket, memory, first] = tuple;
  if (memory < 0) return std::make_unique<Socket>(socket);
  return std::make_unique<Pipe>(socket, memory, first);
}

RailStreams streams(const RailTuple& tuple) {
  const auto& [control, lifeline, stripes] = tuple;
  RailStreams rail{stream(control), lifeline ? stream(*lifeline) : nullptr};
  for (const StreamTuple& stripe : stripes) rail.stripes.push_back(stream(stripe));
  return rail;
}

// Python's reference to a link. Once the link has broken, calls do nothing and return a default
// value.
struct LinkHandle {
  Engine* engine;
  std::weak_ptr<Link> link;

  template <class Body>
  auto with(Body body) const {
    decltype(body(std::declval<Link&>())) result{};
    engine->with_link(link, [&](Link& live) { result = body(live); });
    return result;
  }
  void change(const std::function<void(Link&)>& body) const { engine->change_link(link, body); }
};

void bind_link(nb::module_& m) {
  using Self = const LinkHandle;
  nb::class_<LinkHandle>(m, "Link")
      .def_prop_ro(
          "up", [](Self& self) { return self.with([](Link& link) { return !link.breaking(); }); },
          Unlocked())
      .def_prop_ro(
          "needs_failed_transport",
          [](Self& self) { return self.with(std::mem_fn(&Link::needs_failed_transport)); },
          Unlocked())
      .def(
          "rails", [](Self& self) { return self.with(std::mem_fn(&Link::rails)); }, Unlocked())
      .def(
          "reconnect",
          [](Self& self, size_t rail, const RailTuple& tuple) {
            RailStreams fresh = streams(tuple);
            self.change([&](Link& link) { link.reconnect(rail, std::move(fresh)); });
          },
          Unlocked())
      .def(
          "set_tier",
          [](Self& self, size_t rail, uint32_t tier) {
            self.change([&](Link& link) { link.set_tier(rail, tier); });
          },
          Unlocked())
      .def(
          "set_fault",
          [](Self& self, size_t rail, const std::string& why) {
            self.change([&](Link& link) { link.set_fault(rail, why); });
          },
          Unlocked())
      .def(
          "add_push_credit",
          [](Self& self, size_t nbytes) {
            self.change([&](Link& link) { link.add_push_credit(nbytes); });
          },
          Unlocked())
      .def(
          "cut",
          [](Self& self, const std::string& why) {
            self.change([&](Link& link) { link.cut(why); });
          },
          Unlocked());
  m.attr("EXCLUDED") = RailState::kExcluded;
  nb::class_<RailState>(m, "RailState")
      .def_ro("tier", &RailState::tier)
      .def_ro("fault", &RailState::fault)
      .def_ro("failures", &RailState::failures)
      .def_ro("corrupted", &RailState::corrupted)
      .def_ro("sent", &RailState::sent)
      .def_ro("eager", &RailState::eager)
      .def_ro("resent", &RailState::resent)
      .def_ro("packets", &RailState::packets)
      .def_ro("lost", &RailState::lost)
      .def_ro("rate", &RailState::rate)
      .def_ro("busy", &RailState::busy);
}

}  // namespace

void bind_links(nb::module_& m) {
  bind_link(m);
  nb::class_<TransportHandle>(m, "Transport");
  m.attr("PIPE_BYTES") = Pipe::bytes();
  nb::borrow<nb::class_<Engine>>(m.attr("Engine"))
      .def(
          "attach",
          [](Engine& self, uint64_t process_id, const std::vector<RailTuple>& tuples,
             TransportHandle* rdma, bool checksums) {
            std::vector<RailStreams> rails;
            for (const RailTuple& tuple : tuples) rails.push_back(streams(tuple));
            auto transport = rdma ? std::move(rdma->transport) : nullptr;
            return LinkHandle{
                &self, self.attach(process_id, std::move(rails), std::move(transport), checksums)};
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg("checksums") = false, Unlocked())
      .def("attached", &Engine::attached, Unlocked())
      .def("connected", &Engine::connected, Unlocked())
      .def(
          "send_note",
          [](Engine& self, uint64_t process_id, const std::string& note) {
            if (note.size() > kEagerBytes) throw std::length_error("a note has at most 64 KiB");
            self.send_note(process_id, note);
          },
          Unlocked())
      .def_prop_ro("notes_fd", &Engine::notes_fd)
      .def("take_notes", [](Engine& self) {
        const auto notes = (nb::gil_scoped_release(), self.take_notes());
        nb::list taken;
        for (const auto& [process_id, note] : notes) {
          taken.append(nb::make_tuple(process_id, nb::bytes(note.data(), note.size())));
        }
        return taken;
      });
}

}  // namespace hetccl
