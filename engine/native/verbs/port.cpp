#include "port.hpp"

#include <algorithm>
#include <cerrno>
#include <span>

namespace hetccl::verbs {
namespace {

Owned<ibv_context> open(const std::string& name) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv().get_device_list(&count),
                                                                  ibv().free_device_list);
  check(list ? 0 : -1, "ibv_get_device_list");
  const std::span devices(list.get(), count);
  const auto found = std::ranges::find(devices, name, ibv().get_device_name);
  check(found == devices.end() ? ENODEV : 0, "ibv_get_device_list");
  return own(ibv().open_device(*found), ibv().close_device, "ibv_open_device");
}

}  // namespace

Port::Port(const std::string& device, uint8_t number)
    : context_(open(device)),
      domain_(own(ibv().alloc_pd(context()), ibv().dealloc_pd, "ibv_alloc_pd")),
      number_(number),
      // A forked child loses every page that is registered, so this one is not the heap's.
      sink_(1) {
  ibv_device_attr limits{};
  check(ibv().query_device(context(), &limits), "ibv_query_device");
  check(ibv().query_port(context(), number, &attributes_), "ibv_query_port");
  // Some drivers claim windows that their provider cannot make.
  const bool claimed = limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  has_windows_ =
      claimed && Owned<ibv_mw>(ibv_alloc_mw(domain(), IBV_MW_TYPE_2), ibv_dealloc_mw) != nullptr;
  const auto address = reinterpret_cast<uintptr_t>(sink());
  register_memory({address, 1, address, -1, RemoteAccess::nobody});
}

void Port::register_memory(const Registration& registration) {
  const auto [address, nbytes, mapped, dma_buf, remote_access, on_device, relaxed] = registration;
  int access = IBV_ACCESS_LOCAL_WRITE;
  if (remote_access == RemoteAccess::windows) access |= IBV_ACCESS_MW_BIND;
  if (remote_access == RemoteAccess::key) access |= IBV_ACCESS_REMOTE_WRITE;
  if (on_device) access |= IBV_ACCESS_REMOTE_READ;  // Only this process's flush may use it.
  const char* call = dma_buf < 0 ? "ibv_reg_mr" : "ibv_reg_dmabuf_mr";
  check(dma_buf < 0 || ibv().reg_dmabuf_mr ? 0 : ENOSYS, call);
  auto register_with = [this, &wanted = registration](int flags) {
    if (wanted.dma_buf >= 0)
      return ibv().reg_dmabuf_mr(domain(), 0, wanted.nbytes, wanted.address, wanted.dma_buf, flags);
    void* pages = reinterpret_cast<void*>(wanted.mapped);
    return ibv().reg_mr_iova2(domain(), pages, wanted.nbytes, wanted.address, flags);
  };
  const int relaxed_access = access | IBV_ACCESS_RELAXED_ORDERING;
  ibv_mr* first = register_with(relaxed && !on_device ? relaxed_access : access);
  Memory memory{registration, own(first, ibv().dereg_mr, call)};
  // If there is no room for a second registration, the strict one serves for everything.
  if (ibv_mr* second = relaxed && on_device ? register_with(relaxed_access) : nullptr)
    memory.strict_region = std::exchange(memory.region, {second, ibv().dereg_mr});
  std::lock_guard lock(mutex_);
  memories_.push_back(std::move(memory));
}

void Port::forget_memory(uintptr_t address) {
  std::lock_guard lock(mutex_);
  std::erase_if(memories_, [&](const Memory& memory) { return memory.address == address; });
}

const Memory* Port::find(const void* data, size_t nbytes) const {
  std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(memories_, [&](const Memory& memory) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(data) - memory.address;
    return offset < memory.nbytes && nbytes <= memory.nbytes - offset;
  });
  return found == memories_.end() ? nullptr : &*found;
}

bool Port::has_device_memory() const {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(memories_, &Memory::on_device);
}

}  // namespace hetccl::verbs
