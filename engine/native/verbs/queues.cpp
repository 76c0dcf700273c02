#include "queues.hpp"

#include <endian.h>
#include <fcntl.h>
#include <sys/epoll.h>

#include <algorithm>
#include <bit>
#include <random>
#include <utility>

namespace hetccl::verbs {
namespace {

constexpr uint32_t kPacketMask = (1 << 24) - 1;

Owned<ibv_qp> create(const Port& port, ibv_cq* queue, uint32_t requests, uint32_t arrivals) {
  ibv_qp_init_attr wanted{.send_cq = queue,
                          .recv_cq = queue,
                          .cap = {2 * requests, std::max(arrivals, 1u), 1, 1},
                          .qp_type = IBV_QPT_RC};
  return own(ibv().create_qp(port.domain(), &wanted), ibv().destroy_qp, "ibv_create_qp");
}

}  // namespace

Completions::Completions(const Port& port, int capacity)
    : channel_(own(ibv().create_comp_channel(port.context()), ibv().destroy_comp_channel,
                   "ibv_create_comp_channel")),
      queue_(own(ibv().create_cq(port.context(), capacity, nullptr, channel_.get(), 0),
                 ibv().destroy_cq, "ibv_create_cq")) {
  check(fcntl(fd(), F_SETFL, O_NONBLOCK), "fcntl");
}

uint32_t Completions::interest() const { return EPOLLIN; }

void Completions::notice(uint32_t) {
  ibv_cq* queue;
  for (void* context; !ibv().get_cq_event(channel_.get(), &queue, &context); armed_ = false) {
    ibv().ack_cq_events(queue, 1);
  }
}

std::span<const ibv_wc> Completions::poll() {
  int count = ibv_poll_cq(queue(), polled_.size(), polled_.data());
  if (!count && !std::exchange(armed_, true)) {
    check(ibv_req_notify_cq(queue(), 0), "ibv_req_notify_cq");
    count = ibv_poll_cq(queue(), polled_.size(), polled_.data());
  }
  check(count < 0 ? EIO : 0, "ibv_poll_cq");
  return std::span(polled_).first(count);
}

QueuePair::QueuePair(const Port& port, const Completions& completions, uint32_t requests,
                     uint32_t arrivals, int allowed)
    : port_(port),
      pair_(create(port, completions.queue(), requests, arrivals)),
      // A NIC reuses a pair's number, and packets for the old pair may still be on their way.
      first_packet_(std::random_device()() & kPacketMask) {
  ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .qp_access_flags = static_cast<unsigned>(allowed)};
  init.port_num = port.number();
  check(ibv().modify_qp(pair_.get(), &init,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        "ibv_modify_qp to INIT");
  if (ibv().query_ece && ibv().query_ece(pair_.get(), &ece_)) ece_ = {};
}

void QueuePair::connect(const Path& path, Name peer) {
  adaptive_ = path.adaptive;
  // Both ends see both offers, and so decide alike without a further round trip.
  const bool has_same_offer = ece_.vendor == peer.ece_vendor && ece_.options == peer.ece_options;
  if (Ece chosen = ece_; path.ece && ece_.options && has_same_offer)
    ibv().set_ece(pair_.get(), &chosen);  // As in NCCL, a pair that refuses works without.
  ibv_qp_attr to{.qp_state = IBV_QPS_RTR,
                 .path_mtu = static_cast<ibv_mtu>(std::bit_width(path.mtu / 256)),
                 .rq_psn = peer.first_packet & kPacketMask,
                 .sq_psn = first_packet_,
                 .dest_qp_num = peer.number};
  to.ah_attr = {.dlid = path.lid, .sl = path.service_level, .port_num = port_.number()};
  to.ah_attr.is_global = path.global;
  if (path.global) {
    to.ah_attr.grh = {
        .sgid_index = port_.gid_index(), .hop_limit = 255, .traffic_class = path.traffic_class};
    std::ranges::copy(path.gid, to.ah_attr.grh.dgid.raw);
  }
  to.pkey_index = path.pkey_index;
  to.max_rd_atomic = to.max_dest_rd_atomic = 1;
  to.min_rnr_timer = 12;
  to.timeout = path.timeout;
  to.retry_cnt = path.retries;
  to.rnr_retry = 6;  // Credits keep a receiver ready, and 7 would retry for ever.
  check(
      ibv().modify_qp(pair_.get(), &to,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_PKEY_INDEX),
      "ibv_modify_qp to RTR");
  to.qp_state = IBV_QPS_RTS;
  check(ibv().modify_qp(pair_.get(), &to,
                        IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        "ibv_modify_qp to RTS");
}

// Late packets are then dropped. Were their window gone first, they would be answered as errors.
void QueuePair::halt() {
  ibv_qp_attr to{.qp_state = IBV_QPS_ERR};
  ibv().modify_qp(pair_.get(), &to, IBV_QP_STATE);
}

void QueuePair::await_arrival(uint64_t id) {
  ibv_recv_wr request{id}, *refused;
  check(ibv_post_recv(pair_.get(), &request, &refused), "ibv_post_recv");
}

void QueuePair::receive(uint64_t id, ibv_sge into) {
  ibv_recv_wr request{.wr_id = id, .sg_list = &into, .num_sge = 1}, *refused;
  check(ibv_post_recv(pair_.get(), &request, &refused), "ibv_post_recv");
}

void QueuePair::send(uint64_t id, ibv_sge from, uint32_t immediate) {
  ibv_send_wr request{.wr_id = id,
                      .sg_list = &from,
                      .num_sge = from.length ? 1 : 0,
                      .opcode = IBV_WR_SEND_WITH_IMM,
                      .send_flags = IBV_SEND_SIGNALED};
  request.imm_data = htobe32(immediate);
  post(request);
}

ibv_sge QueuePair::local(const char* data, uint32_t nbytes) const {
  const Memory* memory = port_.find(data, nbytes);
  check(memory ? 0 : EFAULT, "finding registered memory");
  return {reinterpret_cast<uintptr_t>(data), nbytes, memory->region->lkey};
}

void QueuePair::post(ibv_send_wr& request) {
  ibv_send_wr* refused;
  check(ibv_post_send(pair_.get(), &request, &refused), "ibv_post_send");
}

// A fabric keeps a write with an immediate on one route. So where it may choose, the data goes in
// a plain write, and an empty one follows, which completes only once all before it has landed.
void QueuePair::write(uint64_t id, const char* data, uint32_t nbytes, Remote to,
                      uint32_t immediate) {
  ibv_sge from = nbytes ? local(data, nbytes) : ibv_sge{};
  const bool apart = nbytes && adaptive_;
  ibv_send_wr last{.wr_id = id,
                   .sg_list = &from,
                   .num_sge = nbytes && !apart ? 1 : 0,
                   .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                   .send_flags = IBV_SEND_SIGNALED};
  last.imm_data = htobe32(immediate);
  last.wr.rdma = {to.address, to.key};
  ibv_send_wr plain{
      .wr_id = id, .next = &last, .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
  plain.wr = last.wr;
  post(apart ? plain : last);
}

void QueuePair::read(uint64_t id, char* data, Remote from) {
  ibv_sge to = local(data, 1);
  ibv_send_wr request{.wr_id = id,
                      .sg_list = &to,
                      .num_sge = 1,
                      .opcode = IBV_WR_RDMA_READ,
                      .send_flags = IBV_SEND_SIGNALED};
  request.wr.rdma = {from.address, from.key};
  post(request);
}

uint32_t QueuePair::open_window(uint64_t id, uint32_t window, const Memory& memory, char* data,
                                size_t nbytes) {
  if (!windows_.contains(window)) {
    windows_.emplace(
        window, own(ibv_alloc_mw(port_.domain(), IBV_MW_TYPE_2), ibv_dealloc_mw, "ibv_alloc_mw"));
  }
  ibv_mw* bound = windows_.at(window).get();
  ibv_send_wr request{.wr_id = id, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
  request.bind_mw = {
      bound,
      ibv_inc_rkey(bound->rkey),
      {memory.region.get(), reinterpret_cast<uintptr_t>(data), nbytes, IBV_ACCESS_REMOTE_WRITE}};
  post(request);
  bound->rkey = request.bind_mw.rkey;
  return bound->rkey;
}

void QueuePair::close_window(uint64_t id, uint32_t window) {
  ibv_send_wr request{.wr_id = id, .opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED};
  request.invalidate_rkey = windows_.at(window)->rkey;
  post(request);
}

}  // namespace hetccl::verbs
