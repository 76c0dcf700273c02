#include <nanobind/nanobind.h>

#include "gate.hpp"

using namespace hetccl;

NB_MODULE(_native, m) {
  m.def("flag_token", [](uintptr_t flag) { return flag_token(reinterpret_cast<Flag*>(flag)); });
  m.attr("WAIT_FOR_FLAG") = reinterpret_cast<uintptr_t>(&wait_for_flag);
  m.attr("WRITE_FLAG") = reinterpret_cast<uintptr_t>(&write_flag);
}
