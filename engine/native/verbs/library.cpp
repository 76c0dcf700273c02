#include "library.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <system_error>

namespace hetccl::verbs {
namespace {

Library load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW);
  auto require = [](void* found) {
    if (!found) throw std::system_error(ELIBACC, std::generic_category(), dlerror());
    return found;
  };
  require(handle);
  Library library;
#define HETCCL_BIND(name) \
  library.name = reinterpret_cast<decltype(library.name)>(require(dlsym(handle, "ibv_" #name)));
  HETCCL_VERBS(HETCCL_BIND)
  HETCCL_BIND(query_port)
#undef HETCCL_BIND
  auto bind_if_present = [handle]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
  };
  bind_if_present(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  bind_if_present(library.query_ece, "ibv_query_ece");
  bind_if_present(library.set_ece, "ibv_set_ece");
  // On an old kernel, a fork would otherwise move registered pages from under the NIC.
  library.fork_init();
  return library;
}

}  // namespace

const Library& ibv() {
  static const Library library = load();
  return library;
}

void check(int result, const char* what) {
  if (result) throw std::system_error(result > 0 ? result : errno, std::generic_category(), what);
}

}  // namespace hetccl::verbs
