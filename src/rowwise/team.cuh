#pragma once

#include "device/launch.cuh"
#include "rowwise/exchange.cuh"
#include "rowwise/fragment.cuh"

// The skeleton of the row kernels: where a thread stands in its team, and the steps of a row.
namespace merganser::rowwise {

template <typename L>
class Team : public Exchange<L::kTier> {
 public:
  // By every thread of the block.
  __device__ Team(const Teams& teams, RowShape shape)
      : Exchange<L::kTier>(teams), teams_(teams), shape_(shape) {}

  // Of this block or cluster in the launch.
  [[nodiscard]] __device__ unsigned group() const {
    return L::kTier == Tier::sm90 ? blockIdx.x >> (__ffs(teams_.blocks) - 1) : blockIdx.x;
  }
  // Among all teams of the launch.
  [[nodiscard]] __device__ unsigned index() const {
    return group() * teams_.teams_per_block + threadIdx.y;
  }
  [[nodiscard]] __device__ bool leads() const { return threadIdx.x == 0 && this->rank() == 0; }

  // Row `index`, with its vectors aligned in `anchor`.
  [[nodiscard]] __device__ TeamRow row(const Rows& anchor, unsigned index) const {
    TeamRow row = row_at_phase(0, index);
    if constexpr (!L::kRegular) {
      const auto start =
          reinterpret_cast<std::uintptr_t>(anchor.data) >> (size_of(anchor.dtype) / 2);
      row.phase = (start + anchor.offset(row.at.outer, row.at.head)) & (teams_.alignment - 1);
    }
    return row;
  }
  [[nodiscard]] __device__ TeamRow row(const Rows& anchor) const { return row(anchor, index()); }
  [[nodiscard]] __device__ TeamRow row_at_phase(int phase, unsigned index) const {
    const bool exists = index < shape_.rows;
    return {shape_.index(exists ? index : 0), exists ? shape_.columns : 0, phase};
  }

  // This thread's elements in one pass over a row.
  [[nodiscard]] __device__ Share<L> share(const TeamRow& row, int pass) const {
    const int part = pass * (L::kTier == Tier::sm90 ? teams_.blocks : 1) + this->rank();
    const int thread = static_cast<int>(threadIdx.x);
    const int step = teams_.threads * kVectorWidth;
    const int first = part * L::kVectors * step + thread * kVectorWidth;
    if constexpr (L::kRegular) return {row.at, first, step, 0, row.columns, -1};

    constexpr int kMargin = Share<L>::kMargin;
    const int begin = kMargin + (-(row.phase + kMargin) & (kVectorWidth - 1));
    const int body = max(row.columns - kMargin - begin, 0) & -kVectorWidth;
    const int edge = thread < begin ? thread : thread + body;
    // The first vector to count is the last aligned one that starts no later than the body.
    const int origin = begin - ((row.phase + begin) & (teams_.alignment - 1));
    return {row.at, origin + first, step, begin, body, part == 0 && edge < row.columns ? edge : -1};
  }

  // Asks L2 for the same share of a later row, so that memory stays busy while teams reduce.
  __device__ void prefetch_row(unsigned index, const Share<L>& share, const auto&... rows) const {
    if (index >= shape_.rows) return;
    const Share<L> later = share.in_row(shape_.index(index));
    (prefetch(rows, later), ...);
  }
  // For a kernel that gives each team one row.
  __device__ void prefetch_ahead(const Share<L>& share, const auto&... rows) const {
    if (teams_.rows_ahead > 0) prefetch_row(index() + teams_.rows_ahead, share, rows...);
  }

  // `gather(share)` loads a share and returns its statistic. `emit(share, total)` writes the
  // results for the share that was loaded last, given the row's statistic.
  __device__ void reduce(const TeamRow& row, auto gather, auto emit) {
    reduce(row, [](const Share<L>&) {}, gather, [](const auto& /*total*/) { return true; }, emit);
  }

  // The same with `gather` in two steps. Until `accept(total)`, on which a warp must agree, the
  // row is measured again.
  __device__ void reduce(const TeamRow& row, auto load, auto measure, auto accept, auto emit) {
    if constexpr (L::kTakesPasses) {
      reduce_in_passes(row, load, measure, accept, emit);
    } else {
      Share<L> own = share(row, 0);
      load(own);
      auto total = this->sum(measure(own));
      if (!accept(total)) {
#pragma unroll 1
        do total = this->sum(measure(own));
        while (!accept(total));
      }
      own.pin();
      emit(own, total);
    }
  }

 private:
  __device__ void reduce_in_passes(const TeamRow& row, auto load, auto measure, auto accept,
                                   auto emit) {
    // One copy of the code serves both trips, and the second starts with what the first loaded
    // last.
    const int start = 1 - teams_.passes;
    decltype(measure(share(row, 0))) total;
#pragma unroll 1
    for (int trip = start; trip < teams_.passes; ++trip) {
      Share<L> own = share(row, abs(trip));
      own.pin();
      load(own);
      const auto part = measure(own);
      if (trip <= 0) total = trip == start ? part : total + part;
      if (trip == 0) total = this->sum(total);
      if (trip == 0 && !accept(total)) {
        trip = start - 1;
      } else if (trip >= 0) {
        own.pin();
        emit(own, total);
      }
    }
  }

  const Teams& teams_;
  RowShape shape_;
};

// Blocks of kMaxBlockThreads on a multiprocessor, for a kernel that holds `rows` of L::Held.
template <typename L>
constexpr int resident_blocks(int rows) {
  constexpr int kBytesForRows = 192;  // of a thread's 256, with two blocks
  return rows * L::kEdge * static_cast<int>(sizeof(typename L::Held)) <= kBytesForRows ? 2 : 1;
}

inline LaunchShape launch_shape(const Teams& teams, std::int64_t count, int stashes = 0) {
  const std::int64_t blocks = ceil_div<std::int64_t>(count, teams.teams_per_block) * teams.blocks;
  return {.blocks = dim3(blocks),
          .threads = dim3(teams.threads, teams.teams_per_block),
          .shared_bytes = static_cast<std::size_t>(stashes) * stash_bytes(teams.vectors) *
                          teams.threads * teams.teams_per_block,
          .cluster_blocks = teams.blocks};
}

// Calls visit(Layout{}) for the kernel that `teams` needs.
template <Tier kTier, typename Visit>
void dispatch_layout(const Teams& teams, Visit&& visit) {
  const auto with = [&]<typename T, bool kRegular>(std::type_identity<T>,
                                                   std::bool_constant<kRegular>) {
    // A row takes a cluster only when one block's registers are full.
    if constexpr (kTier != Tier::sm90) {
      if (teams.vectors == 1) return visit(Layout<T, 1, kRegular, kTier>{});
    }
    visit(Layout<T, kMaxVectors, kRegular, kTier>{});
  };
  const auto holding = [&](auto type) {
    teams.regular ? with(type, std::true_type{}) : with(type, std::false_type{});
  };
  if (teams.held == DType::float32) return holding(std::type_identity<float>{});
  dispatch_16_bit(teams.held, holding);
}

// The same for a kernel that uses Team::reduce.
template <Tier kTier, typename Visit>
void dispatch_holding_layout(Teams teams, Visit&& visit) {
  if (teams.passes > 1) {
    teams.held = DType::float32;
    teams.regular = false;
  }
  dispatch_layout<kTier>(teams, visit);
}

}  // namespace merganser::rowwise
