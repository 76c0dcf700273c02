// A connection in memory. Its bytes arrive only when the fuzzer says so.
#pragma once

#include <algorithm>
#include <cerrno>
#include <memory>
#include <string>

#include "streams/stream.hpp"

namespace hetccl::fuzz {

// One direction of a connection.
struct Wire {
  static constexpr size_t kCapacity = 300 << 10;

  std::string bytes;
  size_t taken = 0, arrived = 0;
  bool closed = false, slow = false;
  int error = 0;

  size_t room() const { return kCapacity - std::min(kCapacity, bytes.size() - taken); }
  void deliver(size_t max_bytes) {
    if (!error) arrived += std::min(max_bytes, bytes.size() - arrived);
  }
};

class MemoryStream final : public Stream {
 public:
  MemoryStream(std::shared_ptr<Wire> in, std::shared_ptr<Wire> out) : in_(in), out_(out) {}
  int fd() const override { return -1; }
  uint32_t interest() const override { return 0; }
  void notice(uint32_t) override {}

  size_t read(char* dst, size_t nbytes) override {
    nbytes = in_->bytes.copy(dst, std::min(nbytes, in_->arrived - in_->taken), in_->taken);
    ended_ = !nbytes && (in_->closed || in_->error);
    if ((in_->taken += nbytes) == in_->bytes.size()) {
      in_->bytes.clear();
      in_->taken = in_->arrived = 0;
    }
    return nbytes;
  }

  size_t write(std::array<iovec, 2> parts) override {
    const size_t before = out_->bytes.size();
    for (auto [base, length] : parts) {
      if (length) out_->bytes.append(static_cast<char*>(base), std::min(length, out_->room()));
    }
    return out_->bytes.size() - before;
  }

  bool writable() const override { return out_->room(); }
  bool ended() const override { return ended_; }
  int error() const override { return in_->error; }
  size_t undelivered() const override { return out_->bytes.size() - out_->arrived; }
  void abandon() override { out_->error = ECONNRESET; }
  void reset(int error) override {
    in_->error = error;
    in_->arrived = in_->taken;
    ended_ = true;
    abandon();
  }
  bool stalled(std::chrono::nanoseconds) const override { return out_->slow; }

 private:
  std::shared_ptr<Wire> in_, out_;
  bool ended_ = false;
};

}  // namespace hetccl::fuzz
