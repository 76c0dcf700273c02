#include "streams/socket.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace hetccl {
namespace {

constexpr auto kSilence = 500ms;
// A stream has stalled after this long plus two round trips. `kStall` outlasts a delayed
// acknowledgement and a short queue.
constexpr auto kStall = 50ms, kLossyStall = 8ms;

tcp_info info_of(int fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

// A busy peer acknowledges late, and then reports what was repeated for nothing.
uint32_t lost(const tcp_info& info) {
  return info.tcpi_total_retrans - std::min(info.tcpi_dsack_dups, info.tcpi_total_retrans);
}

}  // namespace

uint32_t Socket::interest() const { return EPOLLIN | EPOLLOUT | EPOLLRDHUP; }

void Socket::notice(uint32_t events) {
  hung_up_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
  readable_ |= hung_up_ || (events & EPOLLIN);
  writable_ |= (events & EPOLLOUT) != 0;
}

size_t Socket::read(char* dst, size_t nbytes) {
  if (size_t held = std::min(nbytes, ahead_stop_ - ahead_start_)) {
    std::memcpy(dst, ahead_.data() + ahead_start_, held);
    ahead_start_ += held;
    return held;
  }
  if (!readable_ || ended_) return 0;
  iovec parts[] = {{dst, nbytes}, {ahead_.data(), ahead_.size()}};
  ssize_t got;
  while ((got = readv(fd_, parts, 2)) < 0 && errno == EINTR) {
  }
  if (got <= 0) {
    readable_ = false;
    ended_ = got == 0 || errno != EAGAIN;
    if (got && ended_) error_ = errno;
    return 0;
  }
  const size_t total = got;
  // A short read emptied the socket, and the next byte to arrive makes a new edge.
  readable_ = hung_up_ || total == nbytes + ahead_.size();
  ahead_start_ = 0;
  ahead_stop_ = total - std::min(total, nbytes);
  return total - ahead_stop_;
}

size_t Socket::write(std::array<iovec, 2> parts) {
  if (!writable_) return 0;
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  ssize_t sent;
  while ((sent = sendmsg(fd_, &message, MSG_NOSIGNAL)) < 0 && errno == EINTR) {
  }
  if (sent >= 0) return sent;
  writable_ = false;
  // The peer's last bytes may still be unread, so it is the reader that finds the end.
  if (errno != EAGAIN) {
    if (!ended_) error_ = errno;
    shutdown(fd_, SHUT_RD);
    notice(EPOLLERR);
  }
  return 0;
}

void Socket::abandon() {
  const linger none{.l_onoff = 1};
  setsockopt(fd_, SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

// Connecting to no address resets a connection, and keeps the descriptor that the engine watches.
void Socket::reset(int error) {
  ended_ = true;
  error_ = error;
  ahead_start_ = ahead_stop_;
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  if (connect(fd_, &nowhere, sizeof nowhere)) shutdown(fd_, SHUT_RDWR);
}

// A paused peer's kernel still answers. TCP_USER_TIMEOUT would take its full buffer for silence.
Stream::Health Socket::health() const {
  const tcp_info info = info_of(fd_);
  const bool asked = info.tcpi_retransmits > 1 || info.tcpi_probes > 2;
  const bool has_room = info.tcpi_snd_wnd >= info.tcpi_snd_mss;
  return {.silent = asked && info.tcpi_last_ack_recv > kSilence.count(),
          .stuck = info.tcpi_retransmits > 2 && has_room,
          .packets = info.tcpi_data_segs_out,
          .lost = lost(info)};
}

bool Socket::stalled(std::chrono::nanoseconds time_without_progress) const {
  if (time_without_progress <= kLossyStall) return false;
  const tcp_info info = info_of(fd_);
  return time_without_progress > (lost(info) ? kLossyStall : kStall) + 2us * info.tcpi_rtt;
}

size_t Socket::undelivered() const {
  int nbytes = 0;
  return ioctl(fd_, SIOCOUTQ, &nbytes) ? 0 : nbytes;
}

}  // namespace hetccl
