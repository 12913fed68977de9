#include "moe/top_k/config.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace merganser::topk {
namespace {

constexpr int kMinThreads = 64;
constexpr int kMaxListed = (88 << 10) / sizeof(Key);  // by one block
// The top k may lie close together, and fill a whole step of one warp.
constexpr int kWarpStep = kStepColumns * kWarpSize;
constexpr int kMinCapacity = kWarpStep + kWarpStep / 4;

int dropped_bits(DType dtype) {
  if (dtype == DType::float32) return 0;
  return dtype == DType::bfloat16 ? 16 : 13;
}

}  // namespace

LongRowConfig choose_config(const TopKProblem& problem, int multiprocessors, int max_blocks) {
  const std::int64_t rows = problem.x.shape.rows;
  const int columns = problem.x.shape.columns;
  // Each warp pays for the searches, so small blocks are better once there are enough of them.
  const bool many_rows = rows > 2 * std::int64_t{multiprocessors};
  const unsigned busy_threads = columns / (many_rows ? 4 * kStepColumns : kStepColumns);
  const int threads = std::clamp(static_cast<int>(std::bit_ceil(busy_threads)), kMinThreads,
                                 many_rows ? kMaxBlockThreads / 2 : kMaxBlockThreads);
  const int steps = ceil_div(columns, threads * kStepColumns);
  int blocks = 1;
  // A cluster's barriers cost about as much as two steps.
  while (blocks < max_blocks && 2 * blocks * rows <= multiprocessors && steps >= 4 * blocks + 2)
    blocks *= 2;

  // Neighbours cost one load between them. But where they are alike, that many times more elements
  // pass, for which only a short list has room.
  const double selected_fraction = static_cast<double>(problem.k) / columns;
  const bool neighbours = selected_fraction < 1.0 / 128;
  const double width = neighbours ? kSampleWidth : 2;
  // The threshold is too high only if this many samples are in the top k: four deviations above
  // their mean.
  const double chance = 1 - std::pow(1 - selected_fraction, width);
  const double mean = chance * threads;
  const int rank = static_cast<int>(mean + 4 * std::sqrt(mean * (1 - chance))) + 4;
  const double passing = 1 - std::pow(std::max(0.0, 1 - 1.0 * rank / threads), 1 / width);

  const int warps = threads / kWarpSize;
  const int max_per_warp = ceil_div(steps, blocks) * kWarpStep;  // the most that a warp sees
  const double expected = passing * columns / (warps * blocks);
  const double wanted = std::max<double>((1 + 5 / std::sqrt(rank)) * expected, kMinCapacity);
  const int capacity =
      static_cast<int>(std::min<double>(wanted, std::min(max_per_warp, kMaxListed / warps)));
  return {.threads = threads,
          .blocks = blocks,
          .format = {.dropped_bits = dropped_bits(problem.x.view.dtype),
                     .column_shift = std::countl_zero(static_cast<unsigned>(columns))},
          .steps_ahead = many_rows ? 1 : 2,
          .samples_neighbours = neighbours,
          .sample_rank = rank,
          .capacity = expected <= capacity ? capacity : 0};
}

}  // namespace merganser::topk
