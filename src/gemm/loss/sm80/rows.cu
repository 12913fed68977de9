// Once the product has run, one kernel sums each row's patches, and another mends G where it must.
#include <algorithm>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "gemm/loss/patches.cuh"

namespace merganser::matmul::loss {
namespace {

using device::fast_exp2;
using device::kLog2E;
using Extent = Rewrite::Extent;

// A block takes a token for each lane, and its warps stride over the patches.
constexpr int kSummingWarps = 16;

// Of some patches of a row. It has no initialisers, so that shared memory can hold it.
struct PatchSums {
  float largest;
  float sum;  // of 2^(log-sum - largest)
  float weighted;
  bool shifted;  // whether any has an offset

  __device__ void add(const PatchSums& other) {
    const float both = fmaxf(largest, other.largest);
    sum = sum * fast_exp2(largest - both) + other.sum * fast_exp2(other.largest - both);
    largest = both;
    weighted += other.weighted;
    shifted |= other.shifted;
  }
};

__device__ PatchSums sum_patches(const Chunk& chunk, int token, int first) {
  constexpr int kAtOnce = 8;
  const int patches = chunk.patches();
  PatchSums sums{.largest = -FLT_MAX};
  for (; first < patches; first += kAtOnce * kSummingWarps) {
    // All the loads start before any is used.
    float log_sums[kAtOnce];
    float weighted[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const std::int64_t at =
          chunk.patch_start(min(first + i * kSummingWarps, patches - 1)) + token;
      log_sums[i] = chunk.log_sums[at];
      weighted[i] = chunk.weighted_sums != nullptr ? chunk.weighted_sums[at] : 0;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kSummingWarps < patches)
        sums.add({log_sums[i], 1, weighted[i], patch_offset(log_sums[i], DType::bfloat16) != 0});
    }
  }
  return sums;
}

// Chooses the row's scale and writes the target's entry. It leaves the other entries as they are if
// it can, by putting the softmax's divisor into the scale.
__device__ Rewrite scale_row(const Chunk& chunk, int token, int target,
                             const RowTerms<float>& terms, float log_sum, bool shifted) {
  // Above any sum of patches without offsets. Only a z-loss can pass it.
  constexpr float kLargestEntry = 0x1p72F;
  const float offset = shifted ? patch_offset(log_sum, DType::bfloat16) : 0;
  const float log_divisor = terms.log_sum_exp * kLog2E;
  float scale = terms.prob_factor * exp2f(offset - log_divisor);
  Rewrite rewrite{shifted ? Extent::shifted_patches : Extent::nothing, target, offset, 1, 0};

  if (chunk.gradient.dtype != DType::bfloat16 || chunk.labels.smoothing != 0 ||
      !(fabsf(terms.at_target / scale) <= kLargestEntry)) {
    scale = terms.scale;
    rewrite = {Extent::everything, target, log_divisor, terms.prob_factor / scale,
               terms.smooth_factor / scale};
  }
  *chunk.row_scale.at<float>(token) = scale;
  if (target >= 0)
    device::store_float(terms.at_target / scale, chunk.gradient, 0, 0, token, target);
  return rewrite;
}

__device__ void finish_row(const Chunk& chunk, int token, const PatchSums& sums) {
  const Label label(chunk.labels, token);
  if (!label.counts) {
    chunk.target_logits[token] = 0;
    if (chunk.losses) *chunk.losses.at<float>(token) = 0;
    if (!chunk.gradient) return;
    *chunk.row_scale.at<float>(token) = 0;
    chunk.rewrites[token] = {Extent::zeros};
    return;
  }
  const float log_sum = sums.largest + log2f(sums.sum);
  const RowTerms<float> terms(chunk.labels, *chunk.totals, class_weight(chunk.labels, label.index),
                              {.origin = 0,
                               .target = label.index < 0 ? NAN : chunk.target_logits[token],
                               .others = log_sum / kLog2E,
                               .weighted = sums.weighted});
  chunk.target_logits[token] = terms.log_sum_exp;
  if (chunk.losses) *chunk.losses.at<float>(token) = terms.loss;
  if (chunk.gradient)
    chunk.rewrites[token] = scale_row(chunk, token, label.index, terms, log_sum, sums.shifted);
}

__global__ void __launch_bounds__(kSummingWarps* kWarpSize)
    linear_loss_rows_kernel(const __grid_constant__ Chunk chunk) {
  __shared__ PatchSums of_warps[kSummingWarps][kWarpSize];
  const int lane = device::lane_index();
  const int warp = device::warp_index();
  const int token = static_cast<int>(blockIdx.x) * kWarpSize + lane;
  const bool inside = token < chunk.labels.tokens;
  if (inside) of_warps[warp][lane] = sum_patches(chunk, token, warp);
  __syncthreads();
  if (warp != 0 || !inside) return;
  PatchSums sums = of_warps[0][lane];
  for (int other = 1; other < kSummingWarps; ++other) sums.add(of_warps[other][lane]);
  finish_row(chunk, token, sums);
}

// A warp takes part of a row. Those of a block take neighbours, whose log-sums share a sector.
constexpr int kRewritingWarps = 8;
constexpr int kVectorsAtOnce = 4;
constexpr int kWarpColumns = kWarpSize * kVectorWidth;
constexpr int kStepColumns = kVectorsAtOnce * kWarpColumns;

// The entries from `column` on, in a patch that has `offset`.
template <typename T>
__device__ device::Vector<T> rewritten(const device::Vector<T>& stored, int column, float offset,
                                       const Rewrite& row, const Chunk& chunk) {
  const Labels& labels = chunk.labels;
  if (row.extent == Extent::zeros) return device::Vector<T>::from([](int) { return 0.0F; });
  const auto from = [&](auto&& entry) {
    return device::Vector<T>::from([&](int i) {
      if (column + i >= labels.classes) return 0.0F;
      return column + i == row.target ? stored[i] : entry(i);
    });
  };
  const auto smooth_factor = [&](int i) {
    return row.smooth_factor * class_weight(labels, column + i);
  };
  const float ratio = row.prob_factor * fast_exp2(offset - row.offset);
  if (stores_logits(chunk)) {
    return from([&](int i) {
      const float z = capped(stored[i], labels);
      return softcap_slope(z, device::fast_reciprocal(labels.softcap)) *
             (row.prob_factor * fast_exp2(z * kLog2E - row.offset) - smooth_factor(i));
    });
  }
  if (defers_slope(labels)) {
    const device::Vector<device::bf16> exps{.quads = {stored.quads[0]}};
    return from([&](int i) {
      const float exponent = offset + __log2f(fmaxf(exps[i], FLT_MIN));
      return softcap_slope(exponent, device::fast_reciprocal(labels.softcap * kLog2E)) *
             (exps[i] * ratio - smooth_factor(i));
    });
  }
  if (labels.class_weight && labels.smoothing != 0)
    return from([&](int i) { return stored[i] * ratio - smooth_factor(i); });
  return from([&](int i) { return stored[i] * ratio - row.smooth_factor; });
}

template <typename T>
__global__ void __launch_bounds__(kRewritingWarps* kWarpSize)
    linear_loss_rewrite_kernel(const __grid_constant__ Chunk chunk) {
  const int token = static_cast<int>(blockIdx.x) * kRewritingWarps + device::warp_index();
  if (token >= chunk.labels.tokens) return;
  const Rewrite row = chunk.rewrites[token];
  if (row.extent == Extent::nothing) return;

  T* const entries = chunk.gradient.at<T>(0, 0, token);
  const int columns = chunk.patches() * kPatchColumns;
  for (int first =
           static_cast<int>(blockIdx.y) * kStepColumns + device::lane_index() * kVectorWidth;
       first < columns; first += static_cast<int>(gridDim.y) * kStepColumns) {
    float offsets[kVectorsAtOnce];
    bool changes[kVectorsAtOnce];
    device::Vector<T> stored[kVectorsAtOnce]{};
#pragma unroll
    for (int i = 0; i < kVectorsAtOnce; ++i) {
      const int patch = min(first + i * kWarpColumns, columns - 1) / kPatchColumns;
      offsets[i] =
          patch_offset(chunk.log_sums[chunk.patch_start(patch) + token], stored_dtype(chunk));
    }
#pragma unroll
    for (int i = 0; i < kVectorsAtOnce; ++i) {
      const int column = first + i * kWarpColumns;
      changes[i] =
          column < columns && (row.extent != Extent::shifted_patches || offsets[i] != row.offset);
      device::load_aligned_if<device::Reuse::none>(changes[i] && row.extent != Extent::zeros,
                                                   stored[i], entries + column);
    }
#pragma unroll
    for (int i = 0; i < kVectorsAtOnce; ++i) {
      const int column = first + i * kWarpColumns;
      device::store_aligned_if(changes[i], rewritten(stored[i], column, offsets[i], row, chunk),
                               entries + column);
    }
  }
}

void rewrite_rows(const Chunk& chunk, const Context& context) {
  // Few blocks to a row, for as a rule they find nothing to do.
  constexpr unsigned kMaxParts = 8;
  const dim3 blocks(ceil_div<unsigned>(chunk.labels.tokens, kRewritingWarps),
                    std::min(ceil_div<unsigned>(chunk.labels.classes, kStepColumns), kMaxParts));
  device::dispatch_16_bit(chunk.gradient.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(linear_loss_rewrite_kernel<T>,
                   {.blocks = blocks, .threads = kRewritingWarps * kWarpSize}, context, chunk);
  });
}

}  // namespace

void finish_rows(const Product& logits, const Chunk& chunk, const Context& context) {
  const unsigned tokens = chunk.labels.tokens;
  device::launch(
      linear_loss_rows_kernel,
      {.blocks = ceil_div<unsigned>(tokens, kWarpSize), .threads = kSummingWarps * kWarpSize},
      context, chunk);
  if (chunk.gradient) rewrite_rows(chunk, context);
  rescore_large_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
