# The fuzzer. It needs clang 16 or later, and the verbs headers.
cmake_minimum_required(VERSION 3.18)
project(fuzz_frames LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)

set(ENGINE ${CMAKE_CURRENT_SOURCE_DIR}/../../engine/native)
set(FUZZED executor/consistency_check executor/flight_recorder executor/group executor/group_failure
           link/checksum link/control link/link link/link_messages link/rail_set link/stripes
           system verbs/control_pair verbs/inbound verbs/outbound verbs/port verbs/queues verbs/writer)
list(TRANSFORM FUZZED REPLACE .+ ${ENGINE}/\\0.cpp)

add_executable(fuzz_frames fuzz_frames.cpp memory_verbs.cpp ${FUZZED})
target_include_directories(fuzz_frames PRIVATE ${ENGINE})
set(SANITIZE -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzz_frames PRIVATE -O1 -g1 -D_GLIBCXX_ASSERTIONS ${SANITIZE})
# No input reaches a shared-memory segment or a kernel, which take long to compile.
target_link_options(fuzz_frames PRIVATE ${SANITIZE} -no-pie LINKER:--unresolved-symbols=ignore-all)
