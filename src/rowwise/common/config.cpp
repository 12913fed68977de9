#include "rowwise/common/config.h"

#include <algorithm>
#include <bit>

namespace merganser::rowwise {
namespace {

int power_of_two_from(int least) { return static_cast<int>(std::bit_ceil<unsigned>(least)); }

// How many vectors a group must span, if its first one is at a multiple of `alignment` elements.
int vectors_to_span(int columns, int alignment) {
  return std::max((columns + alignment) / kVectorWidth - 1, 1);
}

// An irregular row's vectors start at a cache line, unless that would take another warp.
int choose_alignment(int columns, bool regular) {
  constexpr int kLine = 64;
  const auto warps = [&](int alignment) {
    return ceil_div(vectors_to_span(columns, alignment), kWarpSize * kMaxVectors);
  };
  return !regular && warps(kVectorWidth) > 1 && warps(kLine) == warps(kVectorWidth) ? kLine
                                                                                    : kVectorWidth;
}

// Short rows and few rows are spread thinly, a vector to a thread.
int choose_vectors(int rows, int row_vectors, bool regular, const RowLimits& limits) {
  // Past this, at least four lanes read side by side: the 64 bytes that memory delivers.
  constexpr int kShortRow = 2 * kMaxVectors;
  const bool is_short = row_vectors <= (regular ? kShortRow : kWarpSize);
  const bool are_few =
      row_vectors <= limits.single_block_threads &&
      std::int64_t{rows} * row_vectors <= std::int64_t{limits.multiprocessors} * kMaxBlockThreads;
  return is_short || are_few ? 1 : kMaxVectors;
}

int choose_prefetch_rows(const RowConfig& config, int columns, const RowLimits& limits) {
  // Of each input. Much less is no lead, and at twice this, lines are evicted before they are read.
  constexpr int kBytesAhead = 4 << 20;
  // Without a cluster, blocks keep memory busy by themselves, but it serves two inputs better in
  // this order.
  const bool pays = config.blocks > 1 || (limits.two_inputs && config.threads > kWarpSize);
  return pays && config.passes == 1 ? ceil_div(kBytesAhead / size_of(config.dtype), columns) : 0;
}

}  // namespace

RowConfig choose_config(RowShape shape, std::initializer_list<const Rows*> operands,
                        std::initializer_list<const Rows*> weights, const RowLimits& limits) {
  const auto all = [](std::initializer_list<const Rows*> list, auto holds) {
    return std::ranges::all_of(list, [&](const Rows* rows) { return !*rows || holds(*rows); });
  };
  const DType dtype = (*operands.begin())->dtype;
  const auto aligned = [](const Rows& rows) { return rows.rows_aligned(16); };
  const auto contiguous = [](const Rows& rows) { return rows.stride[2] == 1; };

  RowConfig config{};
  config.dtype =
      all(operands, [&](const Rows& rows) { return rows.dtype == dtype; }) ? dtype : DType::float32;
  config.regular =
      shape.columns % kVectorWidth == 0 && all(operands, aligned) && all(weights, aligned);
  config.contiguous = shape.empty() || shape.columns == 1 ||
                      (all(operands, contiguous) && all(weights, contiguous));
  config.alignment = choose_alignment(shape.columns, config.regular);
  const int row_vectors = vectors_to_span(shape.columns, config.alignment);
  config.vectors = choose_vectors(shape.rows, row_vectors, config.regular, limits);

  // An irregular row's ends go to the lanes of the first warp, an element to each.
  const int least_threads = config.regular ? 1 : std::min(shape.columns, kWarpSize);
  const int group_threads = std::max(ceil_div(row_vectors, config.vectors), least_threads);
  const int small_blocks = power_of_two_from(ceil_div(group_threads, kSmallBlockThreads));
  config.blocks = group_threads <= limits.single_block_threads
                      ? 1
                      : std::min(small_blocks, limits.cluster_blocks);
  config.passes = ceil_div(group_threads, config.blocks * limits.block_threads);
  const int threads = ceil_div(group_threads, config.blocks * config.passes);
  const bool packed = threads <= kWarpSize;
  config.threads = packed ? power_of_two_from(threads) : ceil_div(threads, kWarpSize) * kWarpSize;
  config.groups_per_block = packed ? limits.packed_block_threads / config.threads : 1;
  config.prefetch_rows = choose_prefetch_rows(config, shape.columns, limits);
  return config;
}

}  // namespace merganser::rowwise
