#include "flags.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <unordered_map>

namespace hetccl {
namespace {

constexpr int kValueBits = 48;
std::array<Flag*, 1 << (64 - kValueBits)> flags;

std::pair<Flag*, uint64_t> decode(void* word) {
  auto bits = reinterpret_cast<uint64_t>(word);
  return {flags[bits >> kValueBits], bits & ((uint64_t{1} << kValueBits) - 1)};
}

}  // namespace

uint64_t flag_token(Flag* flag) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  static std::unordered_map<Flag*, uint64_t> indices;
  if (!indices.contains(flag) && indices.size() == flags.size())
    throw std::length_error("a process can have at most 65536 flags");
  const uint64_t index = indices.try_emplace(flag, indices.size()).first->second;
  if (!flags[index]) flags[index] = flag;
  return index << kValueBits;
}

// The engine raises the flag at the operation's deadline at the latest, which bounds this wait.
void wait_for_flag(void* word) {
  using namespace std::chrono;
  auto [flag, value] = decode(word);
  for (auto start = steady_clock::now(); flag->load(std::memory_order_acquire) < value;) {
    std::this_thread::sleep_for(
        std::clamp<nanoseconds>((steady_clock::now() - start) / 8, 1us, 1ms));
  }
}

void write_flag(void* word) {
  auto [flag, value] = decode(word);
  for (uint64_t old = flag->load(); old < value && !flag->compare_exchange_weak(old, value);) {
  }
}

uint64_t start_callback_thread(int (*set_device)(int), int device, int (*run_next)(int)) {
  using namespace std::chrono;
  std::thread thread([=] {
    pthread_setname_np(pthread_self(), "hetccl-callback");
    set_device(device);
    // It fails until a stream has been given to this thread, and again once the runtime has ended.
    for (microseconds pause = 50us;; pause = std::min<microseconds>(2 * pause, 100ms)) {
      while (!run_next(-1)) pause = 50us;
      std::this_thread::sleep_for(pause);
    }
  });
  const uint64_t id = thread.native_handle();
  thread.detach();
  return id;
}

}  // namespace hetccl
