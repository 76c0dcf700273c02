// libibverbs, opened on first use, so that a host without it can still import hetccl.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

namespace hetccl::verbs {

// clang-format off
#define HETCCL_VERBS(X) \
  X(ack_cq_events) X(alloc_pd) X(close_device) X(create_comp_channel) X(create_cq) X(create_qp) \
  X(dealloc_pd) X(dereg_mr) X(destroy_comp_channel) X(destroy_cq) X(destroy_qp) X(fork_init) \
  X(free_device_list) X(get_cq_event) X(get_device_list) X(get_device_name) X(modify_qp) \
  X(open_device) X(query_device) X(reg_mr_iova2) X(wc_status_str)
// clang-format on

// This is `ibv_ece`, which the oldest headers lack.
struct Ece {
  uint32_t vendor, options, mask;
};

// The rest of the API is inline, and calls the provider through the objects that these make.
struct Library {
#define HETCCL_DECLARE(name) decltype(&::ibv_##name) name;
  HETCCL_VERBS(HETCCL_DECLARE)
#undef HETCCL_DECLARE
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);
  // These are null if the library is too old to have them.
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, uint64_t, size_t, uint64_t, int, int);
  int (*query_ece)(ibv_qp*, Ece*);
  int (*set_ece)(ibv_qp*, Ece*);
};

const Library& ibv();  // Throws if it cannot be loaded.

// Both throw `std::system_error`: for a result that is not 0, or from errno for a null one.
void check(int result, const char* what);
template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;
template <class T>
Owned<T> own(T* made, int (*destroy)(T*), const char* what) {
  check(made ? 0 : -1, what);
  return {made, destroy};
}

}  // namespace hetccl::verbs
