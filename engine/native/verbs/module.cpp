// The Python module. engine/_verbs.pyi states its types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/binding.hpp"
#include "probe.hpp"
#include "writer.hpp"

using namespace hetccl;
using namespace hetccl::verbs;

namespace {

using Pair = std::pair<uint32_t, uint32_t>;
using AddressRange = std::pair<uintptr_t, size_t>;
using RouteTuple = std::tuple<Handle<Port>, Path, Path>;

void bind_port(nb::module_& m) {
  nb::enum_<RemoteAccess>(m, "RemoteAccess")
      .value("nobody", RemoteAccess::nobody)
      .value("windows", RemoteAccess::windows)
      .value("key", RemoteAccess::key);
  using Self = Handle<Port>;
  nb::class_<Self>(m, "Port")
      .def("__init__",
           [](Self* self, const std::string& device, uint8_t number) {
             new (self) Self{std::make_shared<Port>(device, number)};
           })
      .def(
          "register_memory",
          [](Self& self, uintptr_t address, size_t nbytes, uintptr_t mapped, int dma_buf,
             RemoteAccess remote_access, bool on_device, bool relaxed) {
            self->register_memory(
                {address, nbytes, mapped, dma_buf, remote_access, on_device, relaxed});
          },
          Unlocked())
      .def("forget_memory", [](Self& self, uintptr_t address) { self->forget_memory(address); })
      .def_prop_rw(
          "gid_index", [](Self& self) { return self->gid_index(); },
          [](Self& self, uint8_t index) { self->set_gid_index(index); })
      .def_prop_ro("lid", [](Self& self) { return self->attributes().lid; })
      .def_prop_ro("mtu", [](Self& self) { return 128 << self->attributes().active_mtu; })
      .def_prop_ro(
          "needs_gid",
          [](Self& self) { return (self->attributes().flags & IBV_QPF_GRH_REQUIRED) != 0; })
      .def_prop_ro("has_windows", [](Self& self) { return self->has_windows(); });
  nb::class_<Path>(m, "Path").def(nb::init<uint32_t, uint16_t, uint16_t, std::array<uint8_t, 16>,
                                           bool, bool, bool, uint8_t, uint8_t, uint8_t, uint8_t>(),
                                  "mtu"_a, "lid"_a, "pkey_index"_a, "gid"_a, "by_gid"_a,
                                  "adaptive"_a, "ece"_a, "service_level"_a, "traffic_class"_a,
                                  "timeout"_a, "retries"_a);
}

void bind_probe(nb::module_& m) {
  nb::class_<Probe>(m, "Probe")
      .def("__init__", [](Probe* self, Handle<Port>& port) { new (self) Probe(port.value); })
      .def_prop_ro("name",
                   [](Probe& self) { return Pair{self.name().number, self.name().first_packet}; })
      .def(
          "connect",
          [](Probe& self, Path path, Pair peer) { self.connect(path, {peer.first, peer.second}); },
          Unlocked())
      .def(
          "admit",
          [](Probe& self, uintptr_t address, size_t nbytes) {
            return self.admit(at(address), nbytes);
          },
          Unlocked())
      .def(
          "write",
          [](Probe& self, uintptr_t address, uint32_t nbytes, uint64_t to, uint32_t key,
             uint32_t times,
             double seconds) { self.write(at(address), nbytes, {to, key}, times, seconds); },
          Unlocked());
}

void bind_writer(nb::module_& m) {
  using Self = Handle<Bounce>;
  nb::class_<Self>(m, "Bounce").def("__init__", [](Self* self, AddressRange in, AddressRange out) {
    new (self) Self{std::shared_ptr<Bounce>(new Bounce{{at(in.first), in.second, kLandingBytes},
                                                       {at(out.first), out.second, kPieceBytes}})};
  });
  m.def(
      "writer",
      [](const std::vector<RouteTuple>& tuples, Self& bounce, size_t eager_bytes,
         uint32_t pairs_per_rail) {
        std::vector<Route> routes;
        for (const auto& [port, there, here] : tuples) routes.push_back({port.value, there, here});
        return TransportHandle{
            std::make_unique<Writer>(routes, bounce.value, eager_bytes, pairs_per_rail)};
      },
      Unlocked());
}

}  // namespace

NB_MODULE(_verbs, m) {
  nb::set_leak_warnings(false);
  nb::module_::import_("hetccl.engine._native");  // It binds `Transport`, and raises `OSError`.
  bind_port(m);
  bind_probe(m);
  bind_writer(m);
  m.attr("MAX_WRITES") = Probe::kMaxWrites;
}
