// One non-blocking TCP connection, watched by an edge-triggered epoll.
#pragma once

#include <sys/uio.h>

#include <array>
#include <string>

#include "system.hpp"
#include "wire.hpp"

namespace hetccl {

class Socket {
 public:
  explicit Socket(int fd) : fd_(fd) {}
  int fd() const { return fd_; }
  void notice(uint32_t epoll_events);

  // Both return the bytes moved: 0 if the socket is not ready, or has ended.
  size_t read(char* dst, size_t nbytes);
  size_t write(std::array<iovec, 2> parts);

  bool writable() const { return writable_; }
  bool ended() const { return ended_; }  // Everything that will ever arrive has been read.
  size_t undelivered() const;            // Bytes that the peer's kernel has not acknowledged.

  // Whether the peer's kernel has been asked something, and has not answered for this long.
  // TCP_USER_TIMEOUT cannot tell that from a paused peer whose buffer is full.
  bool silent_for(std::chrono::milliseconds time) const;

 private:
  Descriptor fd_;
  bool readable_ = true, writable_ = true, hung_up_ = false, ended_ = false;
  // Read beyond what was asked for, so that a header and a small payload take one system call.
  std::array<char, 2048> ahead_;
  size_t ahead_start_ = 0, ahead_stop_ = 0;
};

}  // namespace hetccl
