// Scenarios about how calls combine: transfers, groups, streams and graphs.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "collectives/suite.hpp"

namespace tutti::test {
namespace {

constexpr std::size_t kSmallBytes = 4096;
constexpr std::size_t kMediumBytes = Suite::kLargeBytes / 16;

// Even ranks post all their sends first and odd ranks all their receives, or the reverse.
void run_transfers_in_one_group(Suite& suite, const std::vector<Call>& calls) {
  Batch batch = suite.batch(calls);
  for (const int parity : {0, 1}) {
    batch.load();
    in_group([&] {
      for (const Rank& rank : suite.team.ranks()) {
        std::array order = {Ends::send, Ends::receive};
        if (rank.index % 2 == parity) std::swap(order[0], order[1]);
        for (const Ends ends : order) {
          for (std::size_t call = 0; call < batch.size(); ++call) batch.trial(rank, call).enqueue(ends);
        }
      }
    });
    batch.check();
  }
}

void need_two_communicators(Team& team) {
  if (team.ranks().front().comms.size() < 2) team.connect();
}

void transfers_pair_up_in_the_order_of_posting(Suite& suite) {
  std::vector<Call> calls;
  const std::size_t large = Suite::kLargeBytes / suite.size() / 2;
  for (const std::size_t bytes :
       {large, std::size_t{1}, std::size_t{0}, std::size_t{777}, std::size_t{777}}) {
    for (int sender = 0; sender < suite.size(); ++sender) {
      for (int receiver = 0; receiver < suite.size(); ++receiver) {
        calls.push_back(suite.draw_transfer(sender, receiver, bytes + bytes * sender / suite.size()));
      }
    }
  }
  run_transfers_in_one_group(suite, calls);
}

void a_group_holds_hundreds_of_transfers(Suite& suite) {
  std::vector<Call> calls(suite.scaled(600, 200));
  for (Call& call : calls) call = suite.draw(Kind::transfer, suite.draw_bytes(kSmallBytes) - 1);
  run_transfers_in_one_group(suite, calls);
}

void a_lone_transfer_to_self_is_refused(Suite& suite) {
  for (Rank& rank : suite.team.ranks()) {
    rank.arena.clear();
    const Buffer buffer = rank.arena.carve(64, 0, [] { return "the buffer of a refused call"; });
    std::ranges::fill(buffer.image, std::byte{1});
    rank.arena.upload();
    ncclComm_t comm = rank.comms.front();
    EXPECT_EQ(ncclSend(buffer.data, 64, ncclUint8, rank.index, comm, rank.api_stream()), ncclInvalidUsage);
    TUTTI_MUST(ncclGroupStart());
    TUTTI_MUST(ncclRecv(buffer.data, 64, ncclUint8, rank.index, comm, rank.api_stream()));
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  }
  suite.team.synchronize();
  expect_images(suite.team);
  suite.run({suite.draw(Kind::all_reduce, 100), suite.draw_transfer(0, 0, 100)});
}

void a_group_holds_any_mix_of_calls(Suite& suite) {
  for (int round = 0; round < suite.scaled(6); ++round) {
    suite.run_in_one_group(suite.draw_many(20, kMediumBytes));
  }
}

void only_the_outermost_group_launches(Suite& suite) {
  Batch batch = suite.batch(suite.draw_many(9, kSmallBytes));
  batch.load();
  in_group([&] {
    for (std::size_t call = 0; call < batch.size(); call += 3) {
      in_group([&] {
        batch.enqueue(call);
        in_group([&] { batch.enqueue(call + 1); });
        in_group([] {});
      });
      batch.enqueue(call + 2);
    }
    suite.team.synchronize();
    expect_images(suite.team);
  });
  batch.check();
}

void a_group_holds_ten_thousand_calls(Suite& suite) {
  suite.run_in_one_group(suite.draw_many(suite.scaled(10'000), 16));
}

void a_group_spans_streams(Suite& suite) {
  std::vector<Call> calls = suite.draw_many(12, kMediumBytes);
  for (Call& call : calls) call.lane = suite.random.one_in(2) ? Lane::first : Lane::second;
  suite.run_in_one_group(calls);
}

// Each rank's second kernel must not get in front of a peer's first in one hardware queue.
void ranks_may_start_on_new_streams_at_the_same_moment(Suite& suite) {
  Batch batch = suite.batch(std::vector(3, suite.draw(Kind::all_reduce, 100)));
  const bool share_queues =
      suite.team.vendor() != gpu::Vendor::cpu && suite.team.worker().job().mode == Mode::threads;
  for (int round = share_queues ? suite.scaled(60, 10) : 1; round > 0; --round) {
    suite.team.settle();
    for (Rank& rank : suite.team.ranks()) rank.streams.front() = rank.device.create_stream();
    batch.load();
    suite.team.settle();
    batch.enqueue_all();
    batch.check();
  }
}

void two_communicators_work_side_by_side(Suite& suite) {
  need_two_communicators(suite.team);
  for (const Lane lane_of_second : {Lane::first, Lane::second}) {
    std::vector<Call> calls = suite.draw_many(suite.scaled(24, 6), kMediumBytes);
    for (std::size_t i = 1; i < calls.size(); i += 2) {
      calls[i].comm = 1;
      calls[i].lane = lane_of_second;
    }
    suite.run(calls);
    suite.run_in_one_group(calls);
  }
}

// If a rank ran its communicators one after the other, each would wait for a peer that is in the other one.
void transfers_cross_between_communicators_on_one_stream(Suite& suite) {
  need_two_communicators(suite.team);
  for (const std::size_t bytes : {std::size_t{8}, Suite::kLargeBytes * 4 / suite.size()}) {
    std::vector<Call> calls;
    for (int sender = 0; sender < suite.size(); ++sender) {
      calls.push_back(suite.draw_transfer(sender, (sender + 1) % suite.size(), bytes));
      calls.back().comm = sender % 2;
    }
    Batch batch = suite.batch(calls);
    batch.load();
    in_group([&] {
      for (const Rank& rank : suite.team.ranks()) {
        batch.trial(rank, rank.index).enqueue(Ends::send);
        batch.trial(rank, (rank.index + suite.size() - 1) % suite.size()).enqueue(Ends::receive);
      }
    });
    batch.check();
  }
}

void calls_follow_each_other_without_a_wait(Suite& suite) {
  suite.run(suite.draw_many(suite.scaled(600), 256));
  suite.run(std::vector(suite.scaled(400), suite.draw(Kind::all_reduce, 64)));
}

void a_rank_that_only_gives_may_run_ahead(Suite& suite) {
  for (const Kind kind : {Kind::broadcast, Kind::scatter, Kind::transfer, Kind::reduce, Kind::gather}) {
    const int root = suite.random.below(suite.size());
    std::vector<Call> calls(suite.scaled(100, 10));
    for (std::size_t i = 0; i < calls.size(); ++i) {
      calls[i] = suite.draw(kind, i % 25 == 9 ? kMediumBytes : suite.draw_bytes(kSmallBytes));
      calls[i].root = root;
      calls[i].receiver = (root + 1) % suite.size();
    }
    Batch batch = suite.batch(calls);
    batch.load();
    const bool root_gets = kind == Kind::reduce || kind == Kind::gather;
    delay_if((suite.team.worker().rank() == root) == root_gets);
    batch.enqueue_all();
    batch.check();
  }
}

// The kernel has fast paths for these, which hand over to the general path when a peer is late.
void small_common_sums_are_right_with_and_without_a_late_rank(Suite& suite) {
  std::vector<Call> calls;
  for (const Type& type : {kFloat32, kFloat16, kBfloat16}) {
    for (const std::size_t count : {1, 3, 250, 1023, 1024, 1025, 2047}) {
      Call& call =
          calls.emplace_back(suite.draw(suite.random.one_in(3) ? Kind::reduce_scatter : Kind::all_reduce, 0));
      call.type = type;
      call.op = Op::sum;
      call.count =
          call.kind == Kind::all_reduce && suite.random.one_in(2) ? count * suite.size() - count % 2 : count;
    }
  }
  suite.run(calls);
  std::erase_if(calls, [](const Call& call) { return call.count * call.type.bytes > kSmallBytes; });
  Batch batch = suite.batch(calls);
  for (const bool grouped : {false, true}) {
    for (const bool late : {false, true}) {
      batch.load();
      suite.team.settle();
      delay_if(late && suite.team.worker().rank() == 0);
      const auto enqueue = [&] { batch.enqueue_all(); };
      grouped ? in_group(enqueue) : enqueue();
      batch.check();
    }
  }
}

// Buffers for all-reduces that each read the result of the one before.
class Chain {
 public:
  static constexpr std::size_t kLinks = 9;

  Chain(Suite& suite, std::size_t count) : team_(suite.team), count_(count), seed_(suite.random.next()) {
    for (Rank& rank : team_.ranks()) {
      rank.arena.clear();
      for (std::size_t link = 0; link < kLinks; ++link) {
        const auto name = [=] { return fmt::format("link {} of a chain", link); };
        links_.push_back(rank.arena.carve(count * sizeof(Bits), 0, name));
        write(links_.back(), link == 0 ? seed_ + rank.index : 0);
      }
      rank.arena.upload();
    }
  }

  // Computes link `to` from the one before it.
  void all_reduce(std::size_t to, Lane lane) {
    team_.together([&](Rank& rank) {
      TUTTI_MUST(ncclAllReduce(link(rank, to - 1).data, link(rank, to).data, count_, ncclUint64, ncclSum,
                               rank.comms.front(), rank.api_stream(lane)));
    });
    sums_.at(to) = true;
  }

  void copy(std::size_t to) {
    for (const Rank& rank : team_.ranks()) {
      rank.device.copy(link(rank, to).data, link(rank, to - 1).data, count_ * sizeof(Bits), rank.stream());
    }
  }

  void check() {
    std::vector<Bits> factors(team_.size());
    for (int rank = 0; rank < team_.size(); ++rank) factors[rank] = seed_ + rank;
    for (std::size_t to = 1; to < kLinks; ++to) {
      if (sums_.at(to)) factors.assign(factors.size(), reduce(kUint64, Op::sum, factors));
      for (const Rank& rank : team_.ranks()) write(link(rank, to), factors[rank.index]);
    }
    team_.synchronize();
    expect_images(team_);
  }

 private:
  const Buffer& link(const Rank& rank, std::size_t index) {
    return links_.at((rank.index - team_.worker().rank()) * kLinks + index);
  }

  void write(const Buffer& buffer, Bits factor) const {
    for (std::size_t i = 0; i < count_; ++i) {
      const Bits value = factor * (2 * i + 1);
      std::memcpy(&buffer.image[i * sizeof value], &value, sizeof value);
    }
  }

  Team& team_;
  std::size_t count_;
  Bits seed_;
  std::vector<Buffer> links_;
  std::array<bool, kLinks> sums_{};
};

void calls_stay_in_order_when_a_communicator_changes_stream(Suite& suite) {
  for (const std::size_t count : {std::size_t{3}, kMediumBytes / sizeof(Bits)}) {
    Chain chain(suite, count);
    delay_if(suite.team.worker().rank() == 0);
    for (std::size_t to = 1; to < Chain::kLinks; ++to)
      chain.all_reduce(to, to % 2 ? Lane::first : Lane::second);
    chain.check();
  }
}

void calls_are_ordered_with_the_other_work_of_their_stream(Suite& suite) {
  for (const std::size_t count : {std::size_t{3}, kMediumBytes / sizeof(Bits)}) {
    Chain chain(suite, count);
    delay_if(suite.team.worker().rank() == 0);
    for (std::size_t to = 1; to < Chain::kLinks; to += 2) {
      chain.copy(to);
      chain.all_reduce(to + 1, Lane::first);
    }
    chain.check();
  }
}

void enqueueing_waits_for_no_peer(Suite& suite) {
  std::vector<Call> calls = suite.draw_many(6, kMediumBytes);
  calls.push_back(suite.draw(Kind::all_reduce, Suite::kLargeBytes / 4));
  Batch batch = suite.batch(calls);
  batch.load();
  for (int turn = 0; turn < suite.size(); ++turn) {
    if (turn == suite.team.worker().rank()) batch.enqueue_all();
    suite.team.worker().barrier();
  }
  batch.check();
}

void calls_work_on_the_null_stream(Suite& suite) {
  // Ranks that share a GPU and a process would share that stream too.
  const bool on_cpu = suite.team.vendor() == gpu::Vendor::cpu;
  if (!on_cpu && suite.team.worker().job().mode != Mode::processes) return;
  std::vector<Call> calls = suite.draw_many(suite.scaled(40, 6), kMediumBytes);
  for (Call& call : calls) call.lane = Lane::null_stream;
  Batch batch = suite.batch(calls);
  for (const bool grouped : {false, true}) {
    batch.load();
    const auto enqueue = [&] { batch.enqueue_all(); };
    grouped ? in_group(enqueue) : enqueue();
    if (!on_cpu) suite.team.ranks().front().device.synchronize(nullptr);
    batch.check();
  }
}

// Some calls of a batch, captured on each rank of the team.
class Captured : Immovable {
 public:
  Captured(Team& team, Batch& batch, std::size_t first, std::size_t count, bool grouped) : team_(team) {
    team_.settle();
    for (const Rank& rank : team_.ranks()) {
      const auto enqueue = [&] {
        for (std::size_t call = first; call < first + count; ++call) batch.trial(rank, call).enqueue();
      };
      graphs_.push_back(rank.device.capture(rank.stream(), [&] { grouped ? in_group(enqueue) : enqueue(); }));
    }
    team_.settle();
  }

  ~Captured() {
    team_.settle();
    graphs_.clear();
    team_.settle();
  }

  void replay(Lane lane = Lane::first) {
    for (std::size_t i = 0; i < graphs_.size(); ++i) graphs_[i]->launch(team_.ranks()[i].stream(lane));
  }

 private:
  Team& team_;
  std::vector<std::unique_ptr<gpu::Graph>> graphs_;
};

void a_graph_reads_new_inputs_on_every_replay(Suite& suite) {
  std::vector<Call> calls = {suite.draw(Kind::all_reduce, 40),
                             suite.draw(Kind::all_reduce, Suite::kLargeBytes / 4),
                             suite.draw_transfer(0, suite.size() - 1, kSmallBytes)};
  calls[0].op = Op::premul_sum;
  calls[0].device_scalar = true;
  for (const Kind kind : kCollectives) calls.push_back(suite.draw(kind, suite.draw_bytes(kMediumBytes)));
  Batch batch = suite.batch(calls);
  for (const bool grouped : {false, true}) {
    batch.load();
    Captured graph(suite.team, batch, 0, batch.size(), grouped);
    expect_images(suite.team);  // capturing ran nothing
    for (int replay = 0; replay < suite.scaled(6, 3); ++replay) {
      batch.load();
      graph.replay();
      batch.check();
    }
  }
}

void graphs_mix_with_each_other_and_with_eager_calls(Suite& suite) {
  // Calls 0 to 2 are one graph, call 3 is another, and the last two are eager.
  std::vector<Call> calls = suite.draw_many(6, kMediumBytes);
  calls[3] = suite.draw(Kind::all_reduce, 100);
  calls[3].place = Place::apart;  // so that it may run many times
  // HIP's graphs cannot wait for another stream, so there the application keeps them in order.
  const Lane other = suite.team.vendor() == gpu::Vendor::hip ? Lane::first : Lane::second;
  calls[5].lane = other;
  Batch batch = suite.batch(calls);
  Captured once(suite.team, batch, 0, 3, false);
  Captured often(suite.team, batch, 3, 1, false);
  for (int round = 0; round < suite.scaled(12, 4); ++round) {
    batch.load();
    batch.enqueue(4 + round % 2);
    for (int replay = 0; replay <= round % 3; ++replay) often.replay();
    once.replay(round % 4 < 2 ? Lane::first : other);
    batch.enqueue(5 - round % 2);
    batch.check();
  }
}

constexpr std::array kOrderingScenarios = {
    TUTTI_SCENARIO(transfers_pair_up_in_the_order_of_posting),
    TUTTI_SCENARIO(a_group_holds_hundreds_of_transfers),
    TUTTI_SCENARIO(a_lone_transfer_to_self_is_refused),
    TUTTI_SCENARIO(a_group_holds_any_mix_of_calls),
    TUTTI_SCENARIO(only_the_outermost_group_launches),
    TUTTI_SCENARIO(a_group_holds_ten_thousand_calls),
    TUTTI_SCENARIO(a_group_spans_streams),
    TUTTI_SCENARIO(ranks_may_start_on_new_streams_at_the_same_moment),
    TUTTI_SCENARIO(calls_follow_each_other_without_a_wait),
    TUTTI_SCENARIO(a_rank_that_only_gives_may_run_ahead),
    TUTTI_SCENARIO(small_common_sums_are_right_with_and_without_a_late_rank),
    TUTTI_SCENARIO(calls_stay_in_order_when_a_communicator_changes_stream),
    TUTTI_SCENARIO(calls_are_ordered_with_the_other_work_of_their_stream),
    TUTTI_SCENARIO(enqueueing_waits_for_no_peer),
    TUTTI_SCENARIO(calls_work_on_the_null_stream),
    TUTTI_SCENARIO(a_graph_reads_new_inputs_on_every_replay),
    TUTTI_SCENARIO(graphs_mix_with_each_other_and_with_eager_calls),
    TUTTI_SCENARIO(two_communicators_work_side_by_side),
    TUTTI_SCENARIO(transfers_cross_between_communicators_on_one_stream),
};

}  // namespace

std::span<const Scenario> ordering_scenarios() { return kOrderingScenarios; }

}  // namespace tutti::test
