# The kernels are compiled once for each instruction set, and reduce.cpp picks one at run time.
add_library(hetccl_reduce STATIC kernels/reduce.cpp)
target_include_directories(hetccl_reduce PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(hetccl_reduce PRIVATE ${HETCCL_WARNINGS})

function(add_kernels name)
  add_library(kernels_${name} OBJECT kernels/codec.cpp kernels/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    HETCCL_KERNELS=reduce_${name} HETCCL_CODEC=convert_${name})
  target_include_directories(kernels_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  # Fused multiply-adds would give different bits on different hosts.
  target_compile_options(kernels_${name} PRIVATE -O3 -ffp-contract=off ${HETCCL_WARNINGS} ${ARGN})
  target_sources(hetccl_reduce PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_kernels(avx2 -mavx2 -mf16c)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/array_signature.cpp
  bindings/flight_recorder.cpp
  bindings/links.cpp
  bindings/module.cpp
  bindings/replay.cpp
  executor/consistency_check.cpp
  executor/engine.cpp
  executor/engine_links.cpp
  executor/flight_recorder.cpp
  executor/group.cpp
  executor/group_failure.cpp
  executor/shm_collectives.cpp
  flags.cpp
  link/checksum.cpp
  link/control.cpp
  link/link.cpp
  link/link_messages.cpp
  link/rail_set.cpp
  link/stripes.cpp
  streams/pipe.cpp
  streams/socket.cpp
  system.cpp
)
target_compile_options(_native PRIVATE ${HETCCL_WARNINGS})
target_link_libraries(_native PRIVATE hetccl_reduce Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION hetccl/engine)

if(NOT HETCCL_RDMA)
  return()
endif()
# Only the headers are needed: the library is opened at run time.
include(CheckCXXSourceCompiles)
unset(HETCCL_HAS_VERBS CACHE)  # They may have been installed since the last build.
check_cxx_source_compiles("#include <infiniband/verbs.h>
  int main() { return IBV_ACCESS_RELAXED_ORDERING + sizeof &ibv_reg_mr_iova2; }" HETCCL_HAS_VERBS)
if(HETCCL_HAS_VERBS)
  nanobind_add_module(_verbs NOMINSIZE NB_SUPPRESS_WARNINGS
    verbs/control_pair.cpp verbs/inbound.cpp verbs/library.cpp verbs/module.cpp
    verbs/outbound.cpp verbs/port.cpp verbs/probe.cpp verbs/queues.cpp verbs/writer.cpp system.cpp)
  target_include_directories(_verbs PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(_verbs PRIVATE ${HETCCL_WARNINGS})
  target_link_libraries(_verbs PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS _verbs LIBRARY DESTINATION hetccl/engine)
else()
  message(WARNING "Building without RDMA. For it, install libibverbs-dev or rdma-core-devel (28 or later).")
endif()
