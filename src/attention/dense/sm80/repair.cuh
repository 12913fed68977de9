#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/dense/sm80/scheduler.cuh"
#include "attention/dense/sm80/smem_operand.cuh"
#include "device/fragment_store.cuh"
#include "device/launch.cuh"

// What the repair kernels share: how they find their few row blocks, and a main loop that is
// compiled once for all head sizes and has no pipeline. A side's *qk* operand is q or k, and its
// *vdo* operand v or grad_out. See docs/attention-kernel.md.
namespace merganser::attention::dense::sm80 {

enum class Need : std::uint8_t {
  nothing,
  large_rows,  // the main kernels left out the queries with a large lse
  everything,  // a hidden NaN may have reached the results
};

// Nonzero if either of two packed elements is NaN or infinite: only then does its exponent carry.
template <typename T>
__device__ std::uint32_t non_finite_bits(std::uint32_t pair) {
  constexpr std::uint32_t kExponents = std::is_same_v<T, device::bf16> ? 0x7f807f80 : 0x7c007c00;
  constexpr std::uint32_t kOnes = std::is_same_v<T, device::bf16> ? 0x00800080 : 0x04000400;
  return ((pair & kExponents) + kOnes) & 0x80008000;
}

// A product of zero and NaN reaches a whole column of a row block, so one row will show it.
template <typename T>
__device__ bool has_non_finite_column(const HeadView<T>& results, Range rows) {
  const auto* row = reinterpret_cast<const uint4*>(results.data + rows.begin * results.stride);
  std::uint32_t bits = 0;
#pragma unroll 8
  for (int i = 0; i < results.columns / kVectorWidth; ++i) {
    const uint4 vector = row[i];
    bits |= non_finite_bits<T>(vector.x) | non_finite_bits<T>(vector.y) |
            non_finite_bits<T>(vector.z) | non_finite_bits<T>(vector.w);
  }
  return bits != 0;
}

// A hidden grad_p that overflows reaches a whole row instead.
template <typename T>
__device__ bool has_non_finite_row(const HeadView<T>& results, Range rows) {
  std::uint32_t bits = 0;
#pragma unroll 16
  for (int row = rows.begin; row < rows.end; ++row) {
    bits |= non_finite_bits<T>(
        *reinterpret_cast<const std::uint32_t*>(results.data + row * results.stride));
  }
  return bits != 0;
}

// Each thread asks need_of(item) of another item, and the whole block then calls repair(item, need)
// for those that have one. Neighbouring items go to different blocks.
template <typename NeedOf, typename Repair>
__device__ __forceinline__ void for_each_repair(unsigned items, NeedOf&& need_of, Repair&& repair) {
  __shared__ Need needs[kThreads];
#pragma unroll 1
  for (unsigned first = blockIdx.x; first < items; first += gridDim.x * kThreads) {
    const unsigned item = first + threadIdx.x * gridDim.x;
    const Need own = item < items ? need_of(item) : Need::nothing;
    if (__syncthreads_or(own != Need::nothing) == 0) continue;
    needs[threadIdx.x] = own;
    __syncthreads();
#pragma unroll 1
    for (unsigned i = 0; i < kThreads; ++i) {
      if (needs[i] != Need::nothing) repair(first + i * gridDim.x, needs[i]);
    }
  }
}

// One wave of blocks, so that a kernel with nothing to repair ends within microseconds.
inline unsigned blocks_for(unsigned items, const Context& context) {
  return std::min(items, 2U * device_info(context.device).multiprocessors);
}

inline constexpr int kRepairM = kWarps * kFragmentSize;
inline constexpr int kRepairN = 32;
inline constexpr int kAccColumns = 128;  // of a result, in one run of the loop

using RepairScores = AccFragment[kRepairN / kFragmentSize];
using RepairAcc = AccFragment[kAccColumns / kFragmentSize];

template <typename T>
struct RepairStorage {
  using Streamed = SmemOperand<T, kRepairN, kMaxHeadSize>;

  SmemOperand<T, kRepairM, kMaxHeadSize> owned_qk, owned_vdo;
  Streamed qk, vdo;
  WorkTile work;
};

// Items go through the heads, and then through the row blocks.
__device__ inline TileCoord tile_of(const Masks& masks, Rows side, int height, int heads,
                                    unsigned item) {
  return {static_cast<int>(item % heads),
          masks.row_block(side, height, static_cast<int>(item / heads))};
}

// The whole block calls every member.
template <typename T, Rows kRows>
class RepairLoop {
 public:
  // Takes a row block of up to kRepairM rows. The forward pass has no grad_out.
  __device__ RepairLoop(const Inputs& inputs, const View<4>& grad_out, const TileCoord& tile)
      : p_(inputs), grad_out_(grad_out), shared_(device::shared_storage<RepairStorage<T>>()) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.work = WorkTile::of<kRows>(inputs, tile, kRepairM, kRepairN);
    __syncthreads();
    const RowBlock& row_block = tile.row_block;
    const int head = work().heads.begin;
    shared_.owned_qk.load(qk(kRows, head), row_block.first, row_block.own);
    if (grad_out) shared_.owned_vdo.load(vdo(kRows, head), row_block.first, row_block.own);
    await_loads();
  }

  [[nodiscard]] __device__ const WorkTile& work() const { return shared_.work; }
  [[nodiscard]] __device__ int row(int half) const {
    return work().row_block.first + top_ + device::fragment_row(half);
  }

  // Calls visit(step, logits) for each tile of columns that is wanted(step).
  template <typename Wanted, typename Visit>
  __device__ __forceinline__ void for_each_step(Wanted&& wanted, Visit&& visit) const {
#pragma unroll 1
    for (StepIterator<kRows, kRepairN> steps(p_.masks.blocks, work()); !steps.done();
         steps.advance()) {
      const Step step = steps.step();
      if (!wanted(step)) continue;
      const ScoreCoord coord = steps.coord(step, top_);
      // This barrier also frees the buffers.
      if (__syncthreads_or(segments_meet(coord)) == 0) continue;
      shared_.qk.load(qk(other(kRows), step.head), step.first, work().seen);
      shared_.vdo.load(vdo(other(kRows), step.head), step.first, work().seen);
      await_loads();
      RepairScores logits[1]{};
      mma_abt(logits, shared_.owned_qk, top_, shared_.qk, p_.head_size);
      to_logits<kRows>(logits[0], p_.scoring, p_.masks, work().band, coord);
      visit(step, logits[0]);
    }
  }

  // Adds the gradients of this step's probabilities.
  __device__ __forceinline__ void add_grad_p(RepairScores (&grad_p)[1]) const {
    mma_abt(grad_p, shared_.owned_vdo, top_, shared_.vdo, p_.value_size);
  }

  // acc += a (this step's vdo or qk operand, from `first_column` on). An element that is not finite
  // reaches only the rows that have `seen` its token. `a` is split into a high and a low T, for
  // large logits come from large q and k, which magnify its rounding.
  __device__ __forceinline__ void accumulate(
      RepairAcc& acc, const RepairScores& a,
      const OperandFragment<T> (&seen)[kRepairN / kFragmentSize], bool of_vdo,
      int first_column) const {
    auto& operand = of_vdo ? shared_.vdo : shared_.qk;
    const int columns = (of_vdo ? p_.value_size : p_.head_size) - first_column;
#pragma unroll
    for (int k = 0; k < kRepairN / kFragmentSize; ++k) {
      const auto high = device::pack<T>(a[k]);
      const auto low = device::pack<T>(a[k] - device::unpack(high));
#pragma unroll
      for (int t = 0; t < kAccColumns / kFragmentSize; ++t) {
        if (t * kFragmentSize >= columns) break;
        auto right = operand.transposed(k * kFragmentSize,
                                        first_column / kPanelColumns + t / kPanelFragments,
                                        t % kPanelFragments);
        if (has_non_finite(right)) [[unlikely]]
          add_and_remove_non_finite(acc[t], seen[k], right);
        device::mma(acc[t], high, right);
        device::mma(acc[t], low, right);
      }
    }
  }

  __device__ __forceinline__ void store(const RepairAcc& acc, const HeadView<T>& to) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      device::store_row(acc, half, to.data + row(half) * to.stride,
                        work().row_block.own.contains(row(half)) ? to.columns : 0);
    }
  }

 private:
  [[nodiscard]] __device__ HeadView<T> qk(Rows side, int query_head) const {
    if (side == Rows::keys) return {p_.k, work().batch, work().kv_head, p_.head_size};
    return {p_.q, work().batch, query_head, p_.head_size};
  }
  [[nodiscard]] __device__ HeadView<T> vdo(Rows side, int query_head) const {
    if (side == Rows::keys) return {p_.v, work().batch, work().kv_head, p_.value_size};
    return {grad_out_, work().batch, query_head, p_.value_size};
  }

  // For any of this lane's elements.
  [[nodiscard]] __device__ bool segments_meet(const ScoreCoord& coord) const {
    if (!p_.masks.query_segments) return true;
    const auto bits =
        LaneBits<kRepairN / kFragmentSize>::template of_segments<kRows>(p_.masks, coord);
    return (bits.words[0][0] | bits.words[1][0]) != 0;
  }

  __device__ static bool has_non_finite(const OperandFragment<T>& fragment) {
    std::uint32_t bits = 0;
#pragma unroll
    for (const std::uint32_t pair : fragment.x) bits |= non_finite_bits<T>(pair);
    return __any_sync(device::kAllLanes, bits != 0) != 0;
  }

  // One product counts the infinities that each row sees, in a digit for each sign. NaN is both.
  __device__ __forceinline__ static void add_and_remove_non_finite(AccFragment& acc,
                                                                   const OperandFragment<T>& seen,
                                                                   OperandFragment<T>& right) {
    constexpr int kRadix = 2 * kFragmentSize;
    const AccFragment values = device::unpack(right);
    AccFragment counts{};
    device::mma(counts, seen, device::pack<T>(AccFragment::from([&](int half, int slot) {
                  const float x = values(half, slot);
                  return (x < INFINITY ? 0.0F : 1.0F) + (x > -INFINITY ? 0.0F : kRadix);
                })));
    acc = acc + AccFragment::from([&](int half, int slot) {
            const auto count = static_cast<unsigned>(counts(half, slot));
            return (count % kRadix != 0 ? INFINITY : 0) - (count >= kRadix ? INFINITY : 0);
          });
    right = device::pack<T>(AccFragment::from(
        [&](int half, int slot) { return isfinite(values(half, slot)) ? values(half, slot) : 0; }));
  }

  const Inputs& p_;
  const View<4>& grad_out_;
  RepairStorage<T>& shared_;
  int top_ = device::warp_index() * kFragmentSize;
};

// 1 where a logit is not hidden, and otherwise 0.
template <typename T>
__device__ __forceinline__ void mark_seen(OperandFragment<T> (&seen)[kRepairN / kFragmentSize],
                                          const RepairScores& logits) {
#pragma unroll
  for (int t = 0; t < kRepairN / kFragmentSize; ++t) {
    seen[t] = device::pack<T>(AccFragment::from(
        [&](int half, int slot) { return logits[t](half, slot) == -INFINITY ? 0.0F : 1.0F; }));
  }
}

struct EveryStep {
  __device__ bool operator()(const Step& /*step*/) const { return true; }
};

}  // namespace merganser::attention::dense::sm80
