// Bytes in order between two processes. Nothing here blocks.
#pragma once

#include <sys/uio.h>

#include <array>
#include <chrono>
#include <cstdint>

namespace hetccl {

// An object with a descriptor that the engine's edge-triggered epoll watches.
class Watched {
 public:
  virtual ~Watched() = default;
  virtual int fd() const = 0;
  virtual uint32_t interest() const = 0;
  virtual void notice(uint32_t epoll_events) = 0;
};

// An object that is polled in every turn. Its descriptor is signalled only while the engine sleeps.
class Polled {
 public:
  virtual bool ready() const = 0;
  virtual void set_sleeping(bool sleeping) = 0;

 protected:
  ~Polled() = default;
};

class Stream : public Watched {
 public:
  // Both return the bytes moved: 0 if the stream is not ready, or has ended.
  virtual size_t read(char* dst, size_t nbytes) = 0;
  virtual size_t write(std::array<iovec, 2> parts) = 0;

  virtual bool writable() const = 0;
  virtual bool ended() const = 0;  // Everything that will ever arrive has been read.
  // The error that ended the stream, or 0 if the peer closed it.
  virtual int error() const { return 0; }
  // The number of bytes that this process's exit could lose.
  virtual size_t undelivered() const { return 0; }
  // Makes the close a reset, so that the peer does not take it for the end of this process.
  virtual void abandon() {}
  // Ends the stream now with this error. The peer sees a reset.
  virtual void reset(int) {}

  struct Health {
    // The peer's kernel has been asked something more than once, and has not answered.
    bool silent;
    // It is heard from, but what is sent to it is lost every time, as past a path's MTU.
    bool stuck;
    uint64_t packets, lost;
  };
  virtual Health health() const { return {}; }
  // Whether this is too long to have gone without any of its bytes being acknowledged.
  virtual bool stalled(std::chrono::nanoseconds) const { return false; }
};

}  // namespace hetccl
