// One TCP connection.
#pragma once

#include "streams/stream.hpp"
#include "system.hpp"

namespace hetccl {

class Socket final : public Stream {
 public:
  explicit Socket(int fd) : fd_(fd) {}
  int fd() const override { return fd_; }
  uint32_t interest() const override;
  void notice(uint32_t epoll_events) override;

  size_t read(char* dst, size_t nbytes) override;
  size_t write(std::array<iovec, 2> parts) override;

  bool writable() const override { return writable_; }
  bool ended() const override { return ended_; }
  size_t undelivered() const override;
  int error() const override { return error_; }
  void abandon() override;
  void reset(int error) override;
  Health health() const override;
  bool stalled(std::chrono::nanoseconds time_without_progress) const override;

 private:
  Descriptor fd_;
  int error_ = 0;
  bool readable_ = true, writable_ = true, hung_up_ = false, ended_ = false;
  // This holds bytes read beyond those asked for, so that a header and a small payload take one
  // system call.
  std::array<char, 2048> ahead_;
  size_t ahead_start_ = 0, ahead_stop_ = 0;
};

}  // namespace hetccl
