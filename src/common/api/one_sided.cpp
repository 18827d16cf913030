// The one-sided calls: each is checked, and then submitted.
#include <span>
#include <vector>

#include "api/arguments.hpp"
#include "api/call_count.hpp"
#include "api/group.hpp"
#include "api/operations.hpp"

namespace tutti::api {
namespace {

comm::OneSidedCall checked_signal(const comm::Communicator& communicator, int peer, int index, int context,
                                  tuttiStream_t stream) {
  check_below(peer, communicator.size(), "peer");
  check_below(index, transport::kSignalIndices, "sigIdx");
  check_below(context, transport::kSignalContexts, "ctx");
  // This refuses a handle that is no stream of CPU ranks before any call of the group has been launched.
  if (communicator.device().info().vendor == gpu::Vendor::cpu)
    static_cast<void>(communicator.device().is_capturing(stream));
  return {peer, transport::signal_of(index, context), stream};
}

void check_no_flags(unsigned flags) {
  if (flags != 0) fail(Status::invalid_argument, "flags is {}, but must be 0", flags);
}

void check_place(const comm::OneSidedCall& put, int rank) {
  const transport::PeerWindow& window = *put.to.window;
  if (put.offset > window.bytes || put.bytes() > window.bytes - put.offset) {
    fail(Status::invalid_argument,
         "{} bytes at peerWinOffset {} do not fit the window of rank {}, which has {}", put.bytes(),
         put.offset, put.peer, window.bytes);
  }
  if (put.peer == rank && put.output() != put.input &&
      overlap(put.output(), put.bytes(), put.input, put.bytes()))
    fail(Status::invalid_argument, "localbuff overlaps the part of the window that it is put into");
}

}  // namespace

void put_signal(const void* input, std::size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                std::size_t offset, int index, int context, unsigned flags, ncclComm_t comm,
                tuttiStream_t stream) {
  as_call_on(comm, [&](const std::shared_ptr<Rank>& rank) {
    comm::Communicator& communicator = rank->open_communicator();
    comm::OneSidedRequest request{&communicator, checked_signal(communicator, peer, index, context, stream)};
    check_no_flags(flags);
    comm::OneSidedCall& put = request.call;
    put.input = static_cast<const std::byte*>(input);
    put.count = count;
    put.type = rank->type_of(type);
    put.offset = offset;
    check_buffer(rank->device(), input, bytes_of(count, put.type, 1, "count"), "localbuff");
    const transport::WindowNumber number = rank->registrations().number_of(window);
    if (count > 0) {
      put.to = communicator.open_peer_window(put, number);
      check_place(put, communicator.rank());
    }
    count_call(communicator.rank());
    submit({&request, 1});
  });
}

void send_signal(int peer, int index, int context, unsigned flags, ncclComm_t comm, tuttiStream_t stream) {
  as_call_on(comm, [&](const std::shared_ptr<Rank>& rank) {
    comm::Communicator& communicator = rank->open_communicator();
    comm::OneSidedRequest request{&communicator, checked_signal(communicator, peer, index, context, stream)};
    check_no_flags(flags);
    count_call(communicator.rank());
    submit({&request, 1});
  });
}

void wait_signal(int count, const ncclWaitSignalDesc_t* signals, ncclComm_t comm, tuttiStream_t stream) {
  as_call_on(comm, [&](const std::shared_ptr<Rank>& rank) {
    comm::Communicator& communicator = rank->open_communicator();
    check_at_least(count, 1, "nDesc");
    std::vector<comm::OneSidedRequest> requests;
    for (const ncclWaitSignalDesc_t& given : std::span(&required(signals, "signalDescs"), count)) {
      check_at_least(given.opCnt, 1, "opCnt");
      requests.push_back(
          {&communicator, checked_signal(communicator, given.peer, given.sigIdx, given.ctx, stream)});
      requests.back().call.awaited = given.opCnt;
    }
    count_call(communicator.rank());
    submit(requests);
  });
}

}  // namespace tutti::api
