// A transport: moves the bytes of a link's large messages, once both ends are ready for them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stream.hpp"
#include "wire.hpp"

namespace hetccl {

struct Cargo {
  Key key;
  char* data;
  size_t nbytes;
};

class Carrier {
 public:
  // What a carrier may ask of its link, from any of the calls below.
  class Owner {
   public:
    virtual void post(Frame frame, std::span<const char> payload = {}) = 0;
    virtual std::optional<Cargo> offered(const Key& key) const = 0;  // And not yet acknowledged.
    virtual void arrived(const Key& key) = 0;
    virtual void cut(std::string_view why) = 0;  // Breaks the link.

   protected:
    ~Owner() = default;
  };

  virtual ~Carrier() = default;  // Afterwards, no message's memory is touched.
  virtual void start(Owner& owner) = 0;

  virtual void expect(const Cargo& cargo) = 0;  // An offer has met its receive.
  virtual void hear(const Frame& frame, const std::string& payload) = 0;  // From the peer's.
  virtual bool release(const Key& key) = 0;  // It was acknowledged. False if that cannot be true.
  virtual void cancel(uint64_t group) = 0;   // Afterwards, none of the group's memory is touched.
  virtual bool pump() = 0;                   // False if there was nothing to do.

  virtual std::vector<Watched*> watched() = 0;
  virtual std::vector<uint64_t> sent() const = 0;             // Bytes, on each stream or rail.
  virtual size_t eager_bytes() const { return kEagerBytes; }  // The most that bypasses it.
  virtual bool direct() const { return false; }      // Whether it reaches this end's device memory.
  virtual bool restless() const { return false; }    // Whether to pump it without being told.
  virtual bool some_ended() const { return false; }  // Of its own streams.
  virtual bool all_ended() const { return true; }
};

}  // namespace hetccl
