// One port of an RDMA NIC, and the memory that is registered with it.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>

#include "library.hpp"
#include "system.hpp"

namespace hetccl::verbs {

// Who may write into registered memory remotely.
enum class RemoteAccess {
  nobody,
  windows,  // One peer, in the range that a memory window is bound to, for as long as it is.
  key,      // Any connected peer that has been told the key, anywhere in it.
};

struct Registration {
  uintptr_t address;  // The address that work requests use.
  size_t nbytes;
  uintptr_t mapped;  // Where the kernel finds its pages, unless there is a dma-buf.
  int dma_buf;
  RemoteAccess remote_access;
  bool on_device, relaxed;
};

struct Memory : Registration {
  Owned<ibv_mr> region;
  // Device memory with relaxed ordering is registered a second time without it, since a relaxed
  // read could overtake the writes that it is meant to flush.
  Owned<ibv_mr> strict_region{nullptr, nullptr};

  uint32_t flush_key() const { return (strict_region ? strict_region : region)->rkey; }
};

class Port {
 public:
  Port(const std::string& device, uint8_t number);

  // Registers memory. Call this before any link uses the port.
  void register_memory(const Registration& registration);
  void forget_memory(uintptr_t address);  // No link may be using the port yet.
  const Memory* find(const void* data, size_t nbytes) const;

  ibv_context* context() const { return context_.get(); }
  ibv_pd* domain() const { return domain_.get(); }
  uint8_t number() const { return number_; }
  // The slot of this end's address in the port's GID table. It may change after a flap.
  uint8_t gid_index() const { return gid_index_; }
  void set_gid_index(uint8_t index) { gid_index_ = index; }
  const ibv_port_attr& attributes() const { return attributes_; }
  bool has_windows() const { return has_windows_; }
  bool has_device_memory() const;
  // Returns registered memory, for reads whose result does not matter.
  char* sink() { return sink_.data(); }

 private:
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  uint8_t number_;
  std::atomic<uint8_t> gid_index_ = 0;
  Mapping sink_;
  ibv_port_attr attributes_{};
  bool has_windows_;
  mutable std::mutex mutex_;  // A caller may add memory while the engine is at work.
  std::deque<Memory> memories_;
};

}  // namespace hetccl::verbs
