// The side of a job that runs in its processes.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>

#include "support/board.hpp"

namespace tutti::test {
namespace {

void await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

class ExitOnFailure : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    const char* file = result.file_name() == nullptr ? "" : result.file_name();
    fmt::print(stderr, "{}:{}: {}\n", file, result.line_number(), result.message());
    std::fflush(nullptr);
    ::_exit(1);
  }
};

// A datagram of one byte with room for one descriptor.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

std::shared_ptr<Board> map_board(int descriptor) {
  void* address = ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) fail_errno("cannot map the job's board");
  return {static_cast<Board*>(address), [](Board* board) { ::munmap(board, sizeof(Board)); }};
}

std::string contents_of(int descriptor) {
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t got = ::pread(descriptor, block.data(), block.size(), static_cast<off_t>(text.size()));
    if (got <= 0) return text;
    text.append(block.data(), static_cast<std::size_t>(got));
  }
}

void run_workers(const Job& job, const Body& body, Board& board, int process) {
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  auto* listener = new ExitOnFailure;
  listeners.Append(listener);

  // Always on threads of their own, where nothing catches an exception and so nothing unwinds.
  const int count = job.mode == Mode::threads ? job.ranks : 1;
  std::vector<std::thread> threads;
  for (int index = process; index < process + count; ++index) {
    threads.emplace_back([&, index] {
      Worker worker(job, board, index);
      body(worker);
      worker.note("exiting");
      board.seats.at(index).left = true;
    });
  }
  for (std::thread& thread : threads) thread.join();
  delete listeners.Release(listener);
}

void Worker::barrier() {
  const std::uint64_t reached = ++board_.seats.at(index_).barriers;
  for (int other = 0; other < worker_count(job_); ++other) {
    const Board::Seat& seat = board_.seats.at(other);
    await([&] { return seat.barriers >= reached || seat.left; });
  }
}

void Worker::broadcast_bytes(void* bytes, std::size_t size, int root) {
  if (job_.mode == Mode::one_thread) return;
  if (index_ == root) std::memcpy(board_.message.data(), bytes, size);
  barrier();
  std::memcpy(bytes, board_.message.data(), size);
  barrier();
}

void Worker::send_descriptor(const Descriptor& descriptor) {
  Envelope envelope;
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  if (::sendmsg(kQueueInput, &envelope.header, 0) < 0) fail_errno("cannot send descriptor {}", number);
}

Descriptor Worker::receive_descriptor() {
  Envelope envelope;
  if (::recvmsg(kQueueOutput, &envelope.header, MSG_CMSG_CLOEXEC) < 0) fail_errno("cannot read the queue");
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights == nullptr) fail(Status::system_error, "the descriptor was dropped on its way");
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Descriptor(number);
}

void Worker::note(std::string_view activity) {
  auto& text = board_.seats.at(index_).activity;
  text.at(activity.copy(text.data(), text.size() - 1)) = '\0';
}

std::string Worker::log() {
  std::fflush(nullptr);
  return contents_of(STDOUT_FILENO);
}

void Worker::die(int signal) {
  std::fflush(nullptr);
  Board::Seat& seat = board_.seats.at(index_);
  seat.dying = true;
  seat.left = true;
  ::kill(::getpid(), signal);
  while (true) ::pause();
}

void Worker::await_exit(int rank) const {
  await([&] { return board_.seats.at(rank).exited.load(); });
}

}  // namespace tutti::test
