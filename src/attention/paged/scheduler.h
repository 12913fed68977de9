#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/paged/problem.h"

// Split-KV: how the GPU tiers divide a call whose lengths only the device knows.
//
// GQA is packed: a request has queries * group rows for each key head, where row r is query r /
// group and head r % group of the group. The rows form tiles and the keys blocks. As in Stream-K,
// all tiles are laid end to end, each as long as its blocks, and each worker takes an equal share
// of that line. A tile that lies in one share goes straight to `out`. The splits of any other go to
// the workspace, for combine_splits.
//
// A worker's members, each a thread block or a cluster, go through neighbouring tiles side by side.
// In decoding those are heads that share lines of memory, and in prefill rows that share keys.
//
// Under batch_invariant, a tile is split where its own length says, and workers take whole splits.
namespace merganser::attention::paged {

// More would leave too many multiprocessors over.
inline constexpr int kMostMembers = 8;

// A kernel's choices. Under batch_invariant, `rows` and `keys` may not depend on the batch.
struct Tiling {
  int rows;         // of a tile
  int members = 1;  // of a worker; it divides key_heads
  int keys;         // of a block; blocks start at its multiples
  int workers;
  int setup_cost;  // a split's prologue and epilogue take as long as so many blocks; at least 1
  int split_cost;  // equal tiles stay whole if that lengthens a share by at most so many blocks
};

// A work tile: some keys, or all, of one tile of rows.
struct KvSplit {
  Request request;
  int key_head;
  int first_row;
  int rows;
  // Row r sees those of these keys that Problem::visible gives it. Slots of the cache and entries
  // of the page table outside this range may hold anything.
  Range keys;
  Range blocks;  // those that hold the keys; with none, the split's results must still be written
  int split;
  int splits;
  std::int64_t first_partial;  // see Plan::partial

  [[nodiscard]] MERGANSER_HOST_DEVICE bool whole() const { return splits == 1; }

  // Where a row is in q, `out` and `lse`. `row` counts from the tile's first.
  struct TokenHead {
    int token;
    int head;
  };
  [[nodiscard]] MERGANSER_HOST_DEVICE TokenHead token_head(const Problem& problem, int row) const {
    const auto query = static_cast<int>(problem.by_group.quotient(first_row + row));
    return {request.first_token + query, (key_head - query) * problem.group + first_row + row};
  }
};

// What a request puts on the line: so many units, each a tile or a fixed split for every member.
struct Workload {
  int row_tiles;
  int splits;  // units for each tile: 1 unless Plan::fixed_splits says otherwise
  int units;
  int length;  // their mean

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t total() const {
    return std::int64_t{units} * length;
  }
};

// Under batch_invariant, only requests of a few queries are split, for others have tiles enough.
inline constexpr int kMaxQueriesToSplit = 4;
inline constexpr int kMaxFixedSplits = 16;
inline constexpr int kKeysPerFixedSplit = 1024;

struct Plan {
  Tiling tiling;  // launch tiling.workers workers, which may be fewer than were asked for
  Divisor by_rows, by_keys, by_members;
  int head_groups;
  int fixed_splits;  // 0 if shares split tiles; else the most that a tile's own length gives

  // The result of each row of a split that is not whole; see partial.cuh.
  float* partial_out;     // [partial][value_size]
  float* partial_maxima;  // [partial]
  int head_stride;
  int split_stride;

  // Unless it is 0, a call whose requests all see at most so many keys needs no shares, and leaves
  // nothing to combine. See sm90/short_kernel.cu.
  int short_keys = 0;

  [[nodiscard]] bool may_split() const { return fixed_splits != 1; }

  // `row` counts from the tile's first.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t partial(const KvSplit& work, int split,
                                                           int row) const {
    return work.first_partial + std::int64_t{split} * split_stride + row;
  }

  // With fixed splits, every row of every request has a place of its own.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t first_fixed_partial(const KvSplit& work) const {
    return std::int64_t{work.request.index} * fixed_splits * split_stride +
           work.key_head * head_stride + work.first_row;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Range tile_keys(const Problem& problem,
                                                      const Request& request, int tile) const {
    const int end_row = std::min((tile + 1) * tiling.rows, request.queries * problem.group);
    return problem.visible(request, quotient(problem.by_group, tile * tiling.rows),
                           quotient(problem.by_group, end_row - 1));
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Range blocks_of(Range keys) const {
    return {quotient(by_keys, keys.begin), quotient(by_keys, keys.end + tiling.keys - 1)};
  }

  // A member's tile in a unit. Units take the last tiles of a head, the first, the last that are
  // left, and so on: each pair has the same causal work.
  struct Tile {
    int head;
    int index;
  };
  [[nodiscard]] MERGANSER_HOST_DEVICE Tile tile(const Workload& load, int unit, int member) const {
    const auto index = static_cast<unsigned>(unit * tiling.members + member);
    const auto head = static_cast<int>(index / load.row_tiles);
    const int within = static_cast<int>(index) - head * load.row_tiles;
    const int round = quotient(by_members, within);
    const int taken = within - (round + 1) / 2 * tiling.members;
    return {head, round % 2 == 0 ? load.row_tiles - 1 - taken : taken};
  }

  // The units of a pair divide its length as their tiles do.
  [[nodiscard]] MERGANSER_HOST_DEVICE int length(const Problem& problem, const Request& request,
                                                 const Workload& load, int unit) const {
    if (load.row_tiles <= tiling.members || load.splits > 1 || (unit | 1) >= load.units)
      return load.length;
    const auto blocks = [&](int of) {
      return blocks_of(tile_keys(problem, request, tile(load, of, tiling.members / 2).index))
          .size();
    };
    const int most = load.length - 1;
    return load.length + std::clamp((blocks(unit) - blocks(unit ^ 1)) / 2, -most, most);
  }

  // The mean tile is taken to be the middle one.
  [[nodiscard]] MERGANSER_HOST_DEVICE Workload workload(const Problem& problem,
                                                        const Request& request) const {
    const int row_tiles = quotient(by_rows, request.queries * problem.group + tiling.rows - 1);
    if (row_tiles == 0) return {0, 1, 0, 1};
    const Range keys = tile_keys(problem, request, row_tiles / 2);
    const Range blocks = blocks_of(keys);
    int length = blocks.end - blocks.begin;
    int splits = 1;
    if (fixed_splits > 1 && request.queries <= kMaxQueriesToSplit) {
      splits = std::min(ceil_div(std::max(keys.size(), 1), kKeysPerFixedSplit), fixed_splits);
      length = ceil_div(length, splits);
    }
    return {row_tiles, splits, row_tiles * head_groups * splits, length + tiling.setup_cost};
  }

  // `common_length` is that of every unit, or 0 if they differ.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t share(std::int64_t total,
                                                         int common_length) const {
    const auto even = std::max<std::int64_t>(ceil_div<std::int64_t>(total, tiling.workers),
                                             2 * tiling.setup_cost);
    if (common_length == 0) return even;
    const std::int64_t whole = ceil_div<std::int64_t>(even, common_length) * common_length;
    return whole - even <= tiling.split_cost ? whole : even;
  }

 private:
  MERGANSER_HOST_DEVICE static int quotient(const Divisor& divisor, int value) {
    return static_cast<int>(divisor.quotient(value));
  }
};

// One worker's way along its share. Kernels get one from make_scheduler in scheduler.cuh.
class TileScheduler {
 public:
  // Begins with the unit at `position`, which is in request `entry`. That starts at `start`.
  // `in_order` is whether Batch::in_order holds for all entries.
  MERGANSER_HOST_DEVICE TileScheduler(int worker, int member, std::int64_t share,
                                      std::int64_t position, int entry, std::int64_t start,
                                      bool in_order = true)
      : share_(share),
        position_(position),
        start_(start),
        worker_(worker),
        member_(member),
        entry_(entry),
        in_order_(in_order) {}

  // Moves on to the next split. Returns false, then and ever after, if there is none.
  MERGANSER_HOST_DEVICE bool next(const Problem& problem, const Plan& plan, KvSplit& work) {
    const std::int64_t begin = worker_ * share_;
    while (entry_ < problem.entries() && start_ < begin + share_) {
      const Request request = problem.request(entry_);
      const Workload load = plan.workload(problem, request);
      if (unit_ == 0 && start_ < position_) {
        unit_ = static_cast<int>((position_ - start_) / load.length) & ~1;
        start_ += std::int64_t{unit_} * load.length;
      }
      const int unit = unit_++;
      const std::int64_t start = start_;
      if (unit_ >= load.units) ++entry_, unit_ = 0;
      if (unit >= load.units) continue;
      const int length = plan.length(problem, request, load, unit);
      start_ += length;
      if (start_ <= position_) continue;

      // A share that ends near an end of the unit does not split it.
      const bool split_by_shares = plan.fixed_splits == 0;
      const int middle = (length - 1) / 2;
      const int margin = split_by_shares ? std::min(plan.tiling.setup_cost, middle) : middle;
      const int first = worker_at(start + margin);
      const int last = split_by_shares ? worker_at(start_ - 1 - margin) : first;
      if (worker_ < first || worker_ > last) continue;

      work = whole(problem, plan, request, plan.tile(load, unit / load.splits, member_));
      work.request.valid = request.valid && in_order_;
      if (load.splits > 1) {
        work.split = unit % load.splits;
        work.splits = load.splits;
        work.first_partial = plan.first_fixed_partial(work);
        keep_blocks(plan, work, work.split, work.split + 1, work.splits);
      } else if (first < last) {
        work.split = worker_ - first;
        work.splits = last - first + 1;
        // The next tile to be split starts with worker `last` or later, so the two cannot overlap.
        work.first_partial =
            std::int64_t{2} * first * plan.split_stride + member_ * plan.head_stride;
        keep_blocks(plan, work, worker_ == first ? 0 : begin - start,
                    worker_ == last ? length : begin + share_ - start, length);
      }
      return true;
    }
    return false;
  }

 private:
  [[nodiscard]] MERGANSER_HOST_DEVICE int worker_at(std::int64_t position) const {
    const std::int64_t within = position - worker_ * share_;
    return within >= 0 && within < share_ ? worker_ : static_cast<int>(position / share_);
  }

  MERGANSER_HOST_DEVICE static KvSplit whole(const Problem& problem, const Plan& plan,
                                             const Request& request, Plan::Tile tile) {
    const int first_row = tile.index * plan.tiling.rows;
    const Range keys = plan.tile_keys(problem, request, tile.index);
    return {.request = request,
            .key_head = tile.head,
            .first_row = first_row,
            .rows = std::min(plan.tiling.rows, request.queries * problem.group - first_row),
            .keys = keys,
            .blocks = plan.blocks_of(keys),
            .split = 0,
            .splits = 1,
            .first_partial = 0};
  }

  // Keeps the blocks from begin / whole to end / whole of the tile.
  MERGANSER_HOST_DEVICE static void keep_blocks(const Plan& plan, KvSplit& work, std::int64_t begin,
                                                std::int64_t end, int whole) {
    const int first = work.blocks.begin;
    const int count = work.blocks.end - first;
    work.blocks = {first + static_cast<int>(begin * count / whole),
                   first + static_cast<int>(end * count / whole)};
    work.keys = {std::max(work.keys.begin, work.blocks.begin * plan.tiling.keys),
                 std::min(work.keys.end, work.blocks.end * plan.tiling.keys)};
  }

  std::int64_t share_;
  std::int64_t position_;
  std::int64_t start_;  // of the next unit
  int worker_;
  int member_;
  int entry_;
  int unit_ = 0;
  bool in_order_;
};

// It has room for 160 thread blocks of 64 rows and 512 channels, or as many smaller ones.
std::size_t workspace_size(const Problem& problem);
Plan make_plan(const Problem& problem, Tiling tiling, const Context& context);

// Combines the splits in a fixed order, unless the plan can have none. On Hopper it reads the
// lengths while the kernel before still runs, so that one must wait for its own predecessor before
// it allows this launch.
void combine_splits(const Problem& problem, const Plan& plan, const Context& context);

}  // namespace merganser::attention::paged
