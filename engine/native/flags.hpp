// Flags are 64-bit counters in pinned memory, and the only place where a device's streams and the
// progress thread meet. A runtime that cannot wait on or write memory from a stream runs the host
// functions below on that stream instead.
#pragma once

#include <atomic>
#include <cstdint>

namespace hetccl {

using Flag = std::atomic<uint64_t>;

// A host function takes one word, which names both a flag and a value: add the value, which is
// below 2^48, to the flag's token.
uint64_t flag_token(Flag* flag);

void wait_for_flag(void* word);  // Returns once the flag is at least the value.
void write_flag(void* word);     // Raises the flag to the value, and never lowers it.

// Starts a thread that runs such host functions for ever, and returns its id. It calls
// `set_device(device)`, and then `run_next(-1)` in a loop. A Python thread would need the GIL
// between two of them.
uint64_t start_callback_thread(int (*set_device)(int), int device, int (*run_next)(int));

}  // namespace hetccl
