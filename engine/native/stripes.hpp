// Carries messages in pieces over streams, each of which takes the next piece when it has room.
#pragma once

#include <deque>
#include <map>

#include "carrier.hpp"
#include "channel.hpp"

namespace hetccl {

class Stripes final : public Carrier {
 public:
  explicit Stripes(std::vector<std::unique_ptr<Stream>> streams);
  void start(Owner& owner) override { owner_ = &owner; }

  void expect(const Cargo& cargo) override;
  void hear(const Frame& frame, const std::string& payload) override;
  bool release(const Key& key) override;
  void cancel(uint64_t group) override;
  bool pump() override;

  std::vector<Watched*> watched() override;
  std::vector<uint64_t> sent() const override;
  bool some_ended() const override;
  bool all_ended() const override;

 private:
  struct Outgoing : Cargo {
    size_t queued = 0;
  };
  struct Incoming : Cargo {
    std::vector<bool> arrived;  // By piece.
    size_t missing;
  };
  struct Stripe {
    Channel channel;
    Frame out;
    size_t out_left = 0;
    const char* out_data = nullptr;
    std::string out_orphan;  // The rest of a piece whose group failed while it was being sent.
    uint64_t sent = 0;
  };

  std::optional<char*> place(const Frame& frame);
  void take(const Key& key);
  void load(Stripe& stripe);
  static bool write(Stripe& stripe);

  Owner* owner_ = nullptr;
  std::deque<Stripe> stripes_;
  size_t first_ = 0;
  std::deque<Outgoing> granted_;
  std::map<Key, Incoming> expected_;
};

}  // namespace hetccl
