#pragma once

#include "attention/dense/portable/walk.cuh"
#include "attention/dense/repair/suspects.cuh"
#include "device/global_rows.cuh"

// The main loop of the repair kernels. It is compiled once for all head sizes, and has no pipeline.
// As in the portable backward pass, a token's *factor* is q or k, and its *payload* grad_out or v.
namespace merganser::attention::dense::repair {

using device::kTile;
using device::PackedTile;
using device::Tile;
using portable::Assignment;
using portable::Head;
using portable::Step;
using portable::Work;

inline constexpr int kHeight = portable::kWarps * kTile;
inline constexpr int kWidth = 32;
inline constexpr int kSummed = 128;  // columns of a result that one sweep makes

using Scores = Tile[kWidth / kTile];
using Sums = Tile[kSummed / kTile];

template <typename T>
struct Storage {
  using Streamed = portable::Operand<T, kWidth, kMaxHeadSize>;

  portable::Operand<T, kHeight, kMaxHeadSize> own_factors, own_payloads;
  Streamed factors, payloads;
  Work work;
};

// Items go through the heads, and then through the strips.
__device__ inline Assignment assignment_of(const Masks& masks, Rows side, int height, int heads,
                                           unsigned item) {
  return {static_cast<int>(item % heads),
          masks.strip(side, height, static_cast<int>(item / heads))};
}

// The whole block calls every member.
template <typename T, Rows kRows>
class Sweep {
 public:
  // Takes a strip of up to kHeight rows. The forward pass has no grad_out.
  __device__ Sweep(const Inputs& inputs, const View<4>& grad_out, const Assignment& assignment)
      : p_(inputs), grad_out_(grad_out), shared_(device::shared_storage<Storage<T>>()) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.work = Work::of<kRows>(inputs, assignment, kHeight, kWidth);
    __syncthreads();
    const Strip& strip = assignment.strip;
    const int head = work().heads.begin;
    shared_.own_factors.load(factors(kRows, head), strip.first, strip.own);
    if (grad_out) shared_.own_payloads.load(payloads(kRows, head), strip.first, strip.own);
    portable::await_loads();
  }

  [[nodiscard]] __device__ const Work& work() const { return shared_.work; }
  [[nodiscard]] __device__ int row(int half) const {
    return work().strip.first + top_ + device::tile_row(half);
  }

  // Calls visit(step, logits) for each tile of columns that is wanted(step).
  template <typename Wanted, typename Visit>
  __device__ __forceinline__ void for_each_step(Wanted&& wanted, Visit&& visit) const {
#pragma unroll 1
    for (portable::Walk<kRows, kWidth> walk(p_.masks.blocks, work()); !walk.done();
         walk.advance()) {
      const Step step = walk.step();
      if (!wanted(step)) continue;
      const Patch patch = walk.patch(step, top_);
      // This barrier also frees the buffers.
      if (__syncthreads_or(segments_meet(patch)) == 0) continue;
      shared_.factors.load(factors(other(kRows), step.head), step.first, work().seen);
      shared_.payloads.load(payloads(other(kRows), step.head), step.first, work().seen);
      portable::await_loads();
      Scores logits[1]{};
      portable::add_dot_products(logits, shared_.own_factors, top_, shared_.factors, p_.head_size);
      to_logits<kRows>(logits[0], p_.scoring, p_.masks, work().band, patch);
      visit(step, logits[0]);
    }
  }

  // Adds the gradients of this step's probabilities.
  __device__ __forceinline__ void add_grad_p(Scores (&grad_p)[1]) const {
    portable::add_dot_products(grad_p, shared_.own_payloads, top_, shared_.payloads, p_.value_size);
  }

  // sums += weights (this step's payloads or factors, from `first_column` on). An element that is
  // not finite reaches only the rows that have `seen` its token. The weights keep twice the digits
  // of T, for large logits come from large factors, which magnify the weights' rounding.
  __device__ __forceinline__ void add_product(Sums& sums, const Scores& weights,
                                              const PackedTile<T> (&seen)[kWidth / kTile],
                                              bool of_payloads, int first_column) const {
    auto& operand = of_payloads ? shared_.payloads : shared_.factors;
    const int columns = (of_payloads ? p_.value_size : p_.head_size) - first_column;
#pragma unroll
    for (int deep = 0; deep < kWidth / kTile; ++deep) {
      const auto high = device::pack<T>(weights[deep]);
      const auto low = device::pack<T>(weights[deep] - device::unpack(high));
#pragma unroll
      for (int t = 0; t < kSummed / kTile; ++t) {
        if (t * kTile >= columns) break;
        auto right = operand.transposed(
            deep * kTile, first_column / portable::kPanelColumns + t / portable::kPanelTiles,
            t % portable::kPanelTiles);
        if (has_non_finite(right)) [[unlikely]]
          add_and_remove_non_finite(sums[t], seen[deep], right);
        device::mma(sums[t], high, right);
        device::mma(sums[t], low, right);
      }
    }
  }

  __device__ __forceinline__ void store(const Sums& sums, const Head<T>& to) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      device::store_row(sums, half, to.data + row(half) * to.stride,
                        work().strip.own.contains(row(half)) ? to.columns : 0);
    }
  }

 private:
  [[nodiscard]] __device__ Head<T> factors(Rows side, int query_head) const {
    if (side == Rows::keys) return {p_.k, work().batch, work().kv_head, p_.head_size};
    return {p_.q, work().batch, query_head, p_.head_size};
  }
  [[nodiscard]] __device__ Head<T> payloads(Rows side, int query_head) const {
    if (side == Rows::keys) return {p_.v, work().batch, work().kv_head, p_.value_size};
    return {grad_out_, work().batch, query_head, p_.value_size};
  }

  // For any of this lane's elements.
  [[nodiscard]] __device__ bool segments_meet(const Patch& patch) const {
    if (!p_.masks.query_segments) return true;
    const auto bits = LaneBits<kWidth / kTile>::template of_segments<kRows>(p_.masks, patch);
    return (bits.words[0][0] | bits.words[1][0]) != 0;
  }

  __device__ static bool has_non_finite(const PackedTile<T>& tile) {
    std::uint32_t bits = 0;
#pragma unroll
    for (const std::uint32_t pair : tile.x) bits |= non_finite_bits<T>(pair);
    return __any_sync(device::kAllLanes, bits != 0) != 0;
  }

  // One product counts the infinities that each row sees, in a digit for each sign. NaN is both.
  __device__ __forceinline__ static void add_and_remove_non_finite(Tile& sum,
                                                                   const PackedTile<T>& seen,
                                                                   PackedTile<T>& right) {
    constexpr int kRadix = 2 * kTile;
    const Tile values = device::unpack(right);
    Tile counts{};
    device::mma(counts, seen, device::pack<T>(Tile::from([&](int half, int slot) {
                  const float x = values(half, slot);
                  return (x < INFINITY ? 0.0F : 1.0F) + (x > -INFINITY ? 0.0F : kRadix);
                })));
    sum = sum + Tile::from([&](int half, int slot) {
            const auto count = static_cast<unsigned>(counts(half, slot));
            return (count % kRadix != 0 ? INFINITY : 0) - (count >= kRadix ? INFINITY : 0);
          });
    right = device::pack<T>(Tile::from(
        [&](int half, int slot) { return isfinite(values(half, slot)) ? values(half, slot) : 0; }));
  }

  const Inputs& p_;
  const View<4>& grad_out_;
  Storage<T>& shared_;
  int top_ = device::warp_index() * kTile;
};

// 1 where a logit is not hidden, and otherwise 0.
template <typename T>
__device__ __forceinline__ void mark_seen(PackedTile<T> (&seen)[kWidth / kTile],
                                          const Scores& logits) {
#pragma unroll
  for (int t = 0; t < kWidth / kTile; ++t) {
    seen[t] = device::pack<T>(Tile::from(
        [&](int half, int slot) { return logits[t](half, slot) == -INFINITY ? 0.0F : 1.0F; }));
  }
}

struct EveryStep {
  __device__ bool operator()(const Step& /*step*/) const { return true; }
};

}  // namespace merganser::attention::dense::repair
