// Completion queues, and the queue pairs of reliable connections. Errors are thrown.
#pragma once

#include <array>
#include <map>
#include <span>

#include "port.hpp"
#include "streams/stream.hpp"

namespace hetccl::verbs {

// How to reach a port. Python chooses all of it.
struct Path {
  uint32_t mtu;  // The MTU is in bytes.
  uint16_t lid, pkey_index;
  std::array<uint8_t, 16> gid;
  bool global;    // Whether packets are routed by GID.
  bool adaptive;  // Whether the fabric may spread a write over several routes.
  bool ece;       // Whether to turn on the NICs' enhanced connection options.
  uint8_t service_level, traffic_class, timeout, retries;
};

// A completion queue, with the channel that wakes the engine for it.
class Completions final : public Watched {
 public:
  Completions(const Port& port, int capacity);
  int fd() const override { return channel_->fd; }
  uint32_t interest() const override;
  void notice(uint32_t epoll_events) override;

  // Returns some completions. After it has returned none, the descriptor signals the next one.
  std::span<const ibv_wc> poll();
  ibv_cq* queue() const { return queue_.get(); }

 private:
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> queue_;
  bool armed_ = false;
  std::array<ibv_wc, 16> polled_;
};

struct Remote {
  uint64_t address;
  uint32_t key;
};

// One end of a reliable connection. Each request gives one completion, with its `id`.
class QueuePair {
 public:
  struct Name {
    uint32_t number, first_packet;
    uint32_t ece_vendor = 0, ece_options = 0;  // What its NIC offers, such as selective repeat.
  };

  // `allowed` is what the other end may do here.
  QueuePair(const Port& port, const Completions& completions, uint32_t requests, uint32_t arrivals,
            int allowed);
  ~QueuePair() { halt(); }
  Name name() const { return {pair_->qp_num, first_packet_, ece_.vendor, ece_.options}; }
  void connect(const Path& path, Name peer);
  void halt();

  // Posts a receive request. Each incoming write consumes one.
  void await_arrival(uint64_t id);
  void write(uint64_t id, const char* data, uint32_t nbytes, Remote to, uint32_t immediate);
  void read(uint64_t id, char* data, Remote from);  // Reads one byte.
  // Posts a receive request with a buffer, for an incoming SEND.
  void receive(uint64_t id, ibv_sge into);
  void send(uint64_t id, ibv_sge from, uint32_t immediate);

  // Lets the other end, and no other, write to a range until `close_window`. Returns the key.
  uint32_t open_window(uint64_t id, uint32_t window, const Memory& memory, char* data,
                       size_t nbytes);
  void close_window(uint64_t id, uint32_t window);

 private:
  ibv_sge local(const char* data, uint32_t nbytes) const;
  void post(ibv_send_wr& request);

  const Port& port_;
  Owned<ibv_qp> pair_;
  uint32_t first_packet_;
  Ece ece_{};
  bool adaptive_ = false;
  // These are freed before the pair that they are bound to.
  std::map<uint32_t, Owned<ibv_mw>> windows_;
};

}  // namespace hetccl::verbs
