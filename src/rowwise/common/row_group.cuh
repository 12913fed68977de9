#pragma once

#include "device/launch.cuh"
#include "rowwise/common/fragment.cuh"
#include "rowwise/common/row_reduce.cuh"

// The skeleton of the row kernels: a thread's place in its row group, and the load, reduce and
// epilogue steps of a row.
namespace merganser::rowwise {

template <typename L>
class RowGroup : public RowReduce<L::kTier> {
 public:
  // By every thread of the block.
  __device__ RowGroup(const RowConfig& config, RowShape shape)
      : RowReduce<L::kTier>(config), config_(config), shape_(shape) {}

  // Within the grid. Without clusters, each block counts as one.
  [[nodiscard]] __device__ unsigned cluster_index() const {
    return L::kTier == Tier::sm90 ? blockIdx.x >> (__ffs(config_.blocks) - 1) : blockIdx.x;
  }
  // Among all groups of the launch.
  [[nodiscard]] __device__ unsigned index() const {
    return cluster_index() * config_.groups_per_block + threadIdx.y;
  }
  [[nodiscard]] __device__ bool is_leader() const { return threadIdx.x == 0 && this->rank() == 0; }

  // Row `index`, with its vectors aligned in `anchor`.
  [[nodiscard]] __device__ GroupRow row(const Rows& anchor, unsigned index) const {
    GroupRow row = row_with_misalignment(0, index);
    if constexpr (!L::kRegular) {
      const auto start =
          reinterpret_cast<std::uintptr_t>(anchor.data) >> (size_of(anchor.dtype) / 2);
      row.misalignment =
          (start + anchor.offset(row.at.outer, row.at.head)) & (config_.alignment - 1);
    }
    return row;
  }
  [[nodiscard]] __device__ GroupRow row(const Rows& anchor) const { return row(anchor, index()); }
  [[nodiscard]] __device__ GroupRow row_with_misalignment(int misalignment, unsigned index) const {
    const bool exists = index < shape_.rows;
    return {shape_.index(exists ? index : 0), exists ? shape_.columns : 0, misalignment};
  }

  // This thread's elements in one pass over a row.
  [[nodiscard]] __device__ ThreadSlice<L> slice_of(const GroupRow& row, int pass) const {
    const int span = pass * (L::kTier == Tier::sm90 ? config_.blocks : 1) + this->rank();
    const int thread = static_cast<int>(threadIdx.x);
    const int step = config_.threads * kVectorWidth;
    const int first = span * L::kVectors * step + thread * kVectorWidth;
    if constexpr (L::kRegular) return {row.at, first, step, 0, row.columns, -1};

    constexpr int kMargin = ThreadSlice<L>::kMargin;
    const int begin = kMargin + (-(row.misalignment + kMargin) & (kVectorWidth - 1));
    const int body = max(row.columns - kMargin - begin, 0) & -kVectorWidth;
    const int edge = thread < begin ? thread : thread + body;
    // The first vector to count is the last aligned one that starts no later than the body.
    const int origin = begin - ((row.misalignment + begin) & (config_.alignment - 1));
    return {row.at, origin + first, step, begin, body, span == 0 && edge < row.columns ? edge : -1};
  }

  // Prefetches the same slice of a later row into L2, so that memory stays busy while groups
  // reduce.
  __device__ void prefetch_row(unsigned index, const ThreadSlice<L>& slice,
                               const auto&... rows) const {
    if (index >= shape_.rows) return;
    const ThreadSlice<L> later = slice.in_row(shape_.index(index));
    (prefetch(rows, later), ...);
  }
  // For a kernel that gives each group one row.
  __device__ void prefetch_ahead(const ThreadSlice<L>& slice, const auto&... rows) const {
    if (config_.prefetch_rows > 0) prefetch_row(index() + config_.prefetch_rows, slice, rows...);
  }

  // `load_and_reduce(slice)` loads a slice and returns its statistic. `epilogue(slice, total)`
  // writes the results for the slice that was loaded last, given the row's statistic.
  __device__ void reduce(const GroupRow& row, auto load_and_reduce, auto epilogue) {
    reduce(
        row, [](const ThreadSlice<L>&) {}, load_and_reduce,
        [](const auto& /*total*/) { return true; }, epilogue);
  }

  // The same with `load_and_reduce` in two steps. The reduction repeats until `accept(total)`,
  // which must be warp-uniform.
  __device__ void reduce(const GroupRow& row, auto load, auto reduce_local, auto accept,
                         auto epilogue) {
    if constexpr (L::kMultiPass) {
      reduce_multi_pass(row, load, reduce_local, accept, epilogue);
    } else {
      ThreadSlice<L> slice = slice_of(row, 0);
      load(slice);
      auto total = this->all_reduce(reduce_local(slice));
      if (!accept(total)) {
#pragma unroll 1
        do total = this->all_reduce(reduce_local(slice));
        while (!accept(total));
      }
      slice.pin();
      epilogue(slice, total);
    }
  }

 private:
  __device__ void reduce_multi_pass(const GroupRow& row, auto load, auto reduce_local, auto accept,
                                    auto epilogue) {
    // One loop makes both reads of the row: backwards to reduce, then forwards for the epilogue,
    // starting with what was loaded last.
    const int start = 1 - config_.passes;
    decltype(reduce_local(slice_of(row, 0))) total;
#pragma unroll 1
    for (int step = start; step < config_.passes; ++step) {
      ThreadSlice<L> slice = slice_of(row, abs(step));
      slice.pin();
      load(slice);
      const auto partial = reduce_local(slice);
      if (step <= 0) total = step == start ? partial : total + partial;
      if (step == 0) total = this->all_reduce(total);
      if (step == 0 && !accept(total)) {
        step = start - 1;
      } else if (step >= 0) {
        slice.pin();
        epilogue(slice, total);
      }
    }
  }

  const RowConfig& config_;
  RowShape shape_;
};

// Blocks of kMaxBlockThreads on a multiprocessor, for a kernel that holds `rows` of L::Element.
template <typename L>
constexpr int resident_blocks(int rows) {
  constexpr int kBytesForRows = 192;  // of a thread's 256, with two blocks
  return rows * L::kEdge * static_cast<int>(sizeof(typename L::Element)) <= kBytesForRows ? 2 : 1;
}

inline LaunchShape launch_shape(const RowConfig& config, std::int64_t count,
                                int smem_accumulators = 0) {
  const std::int64_t blocks =
      ceil_div<std::int64_t>(count, config.groups_per_block) * config.blocks;
  return {.blocks = dim3(blocks),
          .threads = dim3(config.threads, config.groups_per_block),
          .shared_bytes = static_cast<std::size_t>(smem_accumulators) *
                          smem_accumulator_bytes(config.vectors) * config.threads *
                          config.groups_per_block,
          .cluster_blocks = config.blocks};
}

// Calls visit(Layout{}) for the kernel that `config` needs.
template <Tier kTier, typename Visit>
void dispatch_layout(const RowConfig& config, Visit&& visit) {
  const auto with = [&]<typename T, bool kRegular>(std::type_identity<T>,
                                                   std::bool_constant<kRegular>) {
    // A row takes a cluster only when one block's registers are full.
    if constexpr (kTier != Tier::sm90) {
      if (config.vectors == 1) return visit(Layout<T, 1, kRegular, kTier>{});
    }
    visit(Layout<T, kMaxVectors, kRegular, kTier>{});
  };
  const auto with_dtype = [&](auto type) {
    config.regular ? with(type, std::true_type{}) : with(type, std::false_type{});
  };
  if (config.dtype == DType::float32) return with_dtype(std::type_identity<float>{});
  dispatch_16_bit(config.dtype, with_dtype);
}

// The same for a kernel that uses RowGroup::reduce.
template <Tier kTier, typename Visit>
void dispatch_reduce_layout(RowConfig config, Visit&& visit) {
  if (config.passes > 1) {
    config.dtype = DType::float32;
    config.regular = false;
  }
  dispatch_layout<kTier>(config, visit);
}

}  // namespace merganser::rowwise
