#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "attention/append/problem.h"
#include "attention/paged/scheduler.h"

namespace merganser::attention::paged {
namespace {

// Packed requests of 8 query heads on 2 key heads.
class Requests {
 public:
  Requests(std::vector<int> keys, const std::vector<int>& queries) : keys_(std::move(keys)) {
    for (const int count : queries) boundaries_.push_back(boundaries_.back() + count);
  }

  Problem problem(int window = kMaxCount, bool batch_invariant = false) {
    Problem problem;
    problem.kv_lens = view(keys_);
    problem.cu_seqlens_q = view(boundaries_);
    problem.packed = true;
    problem.requests = static_cast<int>(keys_.size());
    problem.tokens = boundaries_.back();
    problem.max_keys = std::ranges::max(keys_);
    problem.heads = 8;
    problem.key_heads = 2;
    problem.group = 4;
    problem.by_group = Divisor(4);
    problem.value_size = 128;
    problem.window = window;
    problem.batch_invariant = batch_invariant;
    return problem;
  }

 private:
  static View<1> view(std::vector<int>& values) {
    return View<1>(Tensor(values.data(), DType::int32, Device::cpu(), {std::ssize(values)}));
  }

  std::vector<int> keys_;
  std::vector<int> boundaries_{0};
};

Plan plan_for(const Problem& problem, int workers, int members = 1) {
  static std::vector<std::byte> workspace(64 << 20);
  const Tiling tiling{.rows = 64,
                      .members = members,
                      .keys = 64,
                      .workers = workers,
                      .setup_cost = 1,
                      .split_cost = 2};
  return make_plan(problem, tiling, {.device = Device::cpu(), .workspace = workspace.data()});
}

// Each member's pieces. The search for its start is the serial form of make_scheduler.
std::vector<std::vector<KvSplit>> work_tiles_of(const Problem& problem, const Plan& plan) {
  std::vector<std::int64_t> starts{0};
  std::set<int> lengths;
  for (int entry = 0; entry < problem.entries(); ++entry) {
    const Workload load = plan.workload(problem, problem.request(entry));
    starts.push_back(starts.back() + load.total());
    if (load.units > 0) lengths.insert(load.length);
  }
  const std::int64_t share = plan.share(starts.back(), lengths.size() == 1 ? *lengths.begin() : 0);
  std::vector<std::vector<KvSplit>> work_tiles;
  for (int i = 0; i < plan.tiling.workers * plan.tiling.members; ++i) {
    const int worker = i / plan.tiling.members;
    const auto start = std::ranges::upper_bound(starts, worker * share) - 1;
    TileScheduler scheduler(worker, i % plan.tiling.members, share, worker * share,
                            static_cast<int>(start - starts.begin()), *start);
    auto& own = work_tiles.emplace_back();
    for (KvSplit work{}; scheduler.next(problem, plan, work);) own.push_back(work);
  }
  return work_tiles;
}

void expect_exact_cover(const Problem& problem, const Plan& plan) {
  std::map<std::tuple<int, int, int>, std::vector<KvSplit>> tiles;
  for (const auto& own : work_tiles_of(problem, plan)) {
    for (const KvSplit& work : own)
      tiles[{work.request.index, work.key_head, work.first_row}].push_back(work);
  }
  const auto capacity =
      static_cast<std::int64_t>(workspace_size(problem) / sizeof(float) / (problem.value_size + 1));
  std::set<std::int64_t> partials;
  int rows = 0;
  for (const auto& [_, work_tiles] : tiles) {
    const KvSplit& first = work_tiles.front();
    const Range keys = plan.tile_keys(problem, first.request, first.first_row / plan.tiling.rows);
    rows += first.rows;
    int next_key = keys.begin;
    for (int split = 0; const KvSplit& work : work_tiles) {
      ASSERT_EQ(work.split, split++);
      ASSERT_EQ(work.splits, std::ssize(work_tiles));
      if (!work.keys.empty()) {
        ASSERT_EQ(std::exchange(next_key, work.keys.end), work.keys.begin);
      }
      for (int i = 0; i < work.rows && !work.whole(); ++i) {
        const std::int64_t partial = plan.partial(work, work.split, i);
        ASSERT_LT(partial, capacity);
        ASSERT_TRUE(partials.insert(partial).second);
      }
    }
    ASSERT_EQ(next_key, keys.end);
  }
  ASSERT_EQ(rows, problem.tokens * problem.heads);
}

TEST(PagedSchedule, CoversEveryKeyOnceAndKeepsPartialsApart) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto up_to_2_to_the = [&](int bits) {
    const unsigned limit = 1U << random() % (bits + 1);
    return static_cast<int>(random() % (limit + 1));
  };
  for (int trial = 0; trial < 600; ++trial) {
    std::vector<int> keys(1 + up_to_2_to_the(6));
    std::vector<int> queries(keys.size());
    std::ranges::generate(keys, [&] { return up_to_2_to_the(16); });
    std::ranges::generate(queries, [&] { return up_to_2_to_the(7); });
    Requests requests(keys, queries);
    const Problem problem =
        requests.problem(trial % 5 == 0 ? up_to_2_to_the(12) : kMaxCount, trial % 3 == 0);
    if (problem.empty()) continue;
    SCOPED_TRACE(trial);
    expect_exact_cover(problem, plan_for(problem, 1 + up_to_2_to_the(9), 1 + trial % 2));
  }
}

int most_blocks(const Problem& problem, int workers) {
  int most = 0;
  for (const auto& own : work_tiles_of(problem, plan_for(problem, workers))) {
    int blocks = 0;
    for (const KvSplit& work : own) blocks += work.blocks.size();
    most = std::max(most, blocks);
  }
  return most;
}

TEST(PagedSchedule, BalancesVeryUnequalLengths) {
  std::vector<int> keys(64, 128);
  keys[17] = 1 << 20;
  Requests requests(keys, std::vector<int>(64, 1));
  constexpr int kBlocks = 2 * (16384 + 63 * 2);
  EXPECT_LE(most_blocks(requests.problem(), 132), 1.02 * kBlocks / 132);
}

TEST(PagedSchedule, BalancesACausalPrefill) {
  for (const int blocks : {64, 256}) {
    Requests requests({64 * blocks}, {64 * blocks});
    const double mean = 2.0 * 4 * blocks * (blocks + 1) / 2 / 132;
    EXPECT_LE(most_blocks(requests.problem(), 132), 1.01 * mean + 3);
  }
}

TEST(PagedSchedule, LeavesEqualTilesWholeWhereThatCostsLittle) {
  Requests requests(std::vector<int>(130, 4096), std::vector<int>(130, 1));
  const Problem problem = requests.problem();
  for (const auto& own : work_tiles_of(problem, plan_for(problem, 132)))
    EXPECT_TRUE(std::ranges::all_of(own, &KvSplit::whole));
}

// The GPU's append finds tokens with one slot by this list alone.
TEST(PagedAppend, ListsEveryRun) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int> keys(1 + below(5));
    std::vector<int> queries(keys.size());
    std::ranges::generate(keys, [&] { return below(150); });
    std::ranges::generate(queries, [&] { return 1 + below(1 + trial % 90); });
    Requests requests(keys, queries);
    Batch batch = requests.problem();
    batch.packed = trial % 2 == 0;
    batch.page_size = 1 + below(20);
    batch.by_page_size = Divisor(batch.page_size);
    batch.max_keys = 120 / batch.page_size * batch.page_size;
    batch.pages = 1;
    int page = 0;
    batch.page_table = View<2>(Tensor(&page, DType::int32, Device::cpu(), {1, 1}));
    const append::AppendProblem problem{batch, {}, {}, 1};

    std::map<int, int> index_of_run;
    for (int i = 0; i < problem.listed_runs(); ++i) {
      if (const append::Run run = problem.listed_run(i); run.page == 0)
        index_of_run[run.first_token] = i;
    }
    for (int token = 0; token < problem.all_tokens(); ++token) {
      const append::Run run = problem.run_of(token);
      if (run.page != 0) continue;
      ASSERT_TRUE(index_of_run.contains(run.first_token)) << trial;
      ASSERT_GE(index_of_run[run.first_token], problem.first_listed_after(run.first_token));
      ASSERT_TRUE(run.offsets.contains(run.slot(token).offset));
    }
  }
}

TEST(PagedAppend, TheLaterOfTwoRunsKeepsTheSlotsThatTheyShare) {
  const append::Run early{.page = 7, .first_token = 10, .offsets = {2, 9}};
  const append::Run late{.page = 7, .first_token = 40, .offsets = {5, 16}};
  EXPECT_EQ(early.overwritten_by(late), (Range{13, 17}));
  EXPECT_TRUE(late.overwritten_by(early).empty());
  EXPECT_TRUE(early.overwritten_by(early).empty());
  EXPECT_TRUE(early.overwritten_by({.page = 8, .first_token = 40, .offsets = {0, 16}}).empty());
}

}  // namespace
}  // namespace merganser::attention::paged
