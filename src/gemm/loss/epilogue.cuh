#pragma once

#include "device/reduce.cuh"
#include "gemm/epilogue/steps.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/loss/patches.cuh"

namespace merganser::matmul::loss {

// Turns logits into sums of exponentials, and into the patches of G if a gradient is wanted.
class LogitsEpilogue {
  static_assert(kPatchColumns == 2 * Strip::kColumns);

 public:
  LogitsEpilogue(const Product& logits, const Chunk& chunk, Tier tier)
      : gradient_(as_stored(chunk), logits, chunk.patches() * kPatchColumns, tier),
        chunk_(chunk),
        target_stride_(chunk.labels.target.stride[0] * size_of(chunk.labels.target.dtype) / 4),
        writes_logits_(chunk.gradient && stores_logits(chunk)) {}

  __device__ void prefetch(const Place& area) const {
    device::prefetch_to_l1(target_of_lane(area));
  }

  // The patch must start at a multiple of its width.
  template <typename Io>
  __device__ __forceinline__ void operator()(Patch& patch, Io& io) const {
    const Labels& labels = chunk_.labels;
    const Place at = patch.places[0];
    const unsigned target = *target_of_lane(at) - at.column;

    if (writes_logits_) write_whole(patch, io);
    if (labels.softcap != 0)
      for_each(patch, [&](float& z, int, Strip::Index) { z = capped(z, labels); });
    if (labels.smoothing != 0) report_weighted_sums(patch, io);
    if (columns_from(at) < kPatchColumns) fill_outside(patch, -INFINITY);
    if (__any_sync(device::kAllLanes, target < kPatchColumns)) take_out_targets(patch, target);

    // Fused into the subtraction of a rounded maximum, it would leave a large remainder.
    for_each(patch, [](float& z, int, Strip::Index) { z = __fmul_rn(z, device::kLog2E); });
    Exponentials exps(patch, Rows{});
    const bool safe = __all_sync(device::kAllLanes, exps.is_safe(at, 0) && exps.is_safe(at, 1));
    if (!safe) exps = Exponentials(patch, largest_of(patch));
    report(exps.log_sums, chunk_.log_sums, at);
    if (!gradient_ || writes_logits_) return;

    if (!safe || gradient_.matrix.dtype != DType::bfloat16)
      exps.move_to_offsets(gradient_.matrix.dtype);
    if (labels.softcap != 0 && !defers_slope(labels)) {
      const float inverse = device::fast_reciprocal(labels.softcap * device::kLog2E);
      for_each(exps.patch, [&](float& exp_z, int strip, Strip::Index i) {
        exp_z *= softcap_slope(patch.strips[strip][i], inverse);
      });
    }
    write_whole(exps.patch, io);
  }

 private:
  // A value for each of the lane's two rows.
  struct Rows {
    float of[2]{};

    // Over the lanes that share each row.
    [[nodiscard]] __device__ Rows summed() const {
      return {{device::quad_sum(of[0]), device::quad_sum(of[1])}};
    }
  };

  // 2^(exponent - shift) for each element.
  struct Exponentials {
    Patch patch;
    Rows shifts;
    Rows log_sums;  // of 2^exponent

    __device__ Exponentials(const Patch& exponents, Rows shifts)
        : patch(exponents), shifts(shifts) {
      Rows sums;
      for_each(patch, [&](float& value, int, Strip::Index i) {
        value = device::fast_exp2(value - shifts.of[i.half]);
        sums.of[i.half] += value;
      });
      sums = sums.summed();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        log_sums.of[half] = shifts.of[half] + __log2f(sums.of[half]);
    }

    [[nodiscard]] __device__ bool is_safe(const Place& at, int half) const {
      return fabsf(log_sums.of[half]) <= kSafeLogSum || device::fragment_row(half) >= at.rows;
    }

    __device__ void move_to_offsets(DType dtype) {
      const auto ratio = [&](int half) {
        return device::fast_exp2(shifts.of[half] - patch_offset(log_sums.of[half], dtype));
      };
      const Rows ratios{{ratio(0), ratio(1)}};
      for_each(patch, [&](float& value, int, Strip::Index i) { value *= ratios.of[i.half]; });
    }
  };

  static Matrix as_stored(const Chunk& chunk) {
    Matrix matrix = chunk.gradient;
    matrix.dtype = stored_dtype(chunk);
    return matrix;
  }

  __device__ static int column_of(int strip, Strip::Index i) {
    return strip * Strip::kColumns + i.column();
  }
  [[nodiscard]] __device__ int columns_from(const Place& at) const {
    return chunk_.labels.classes - at.column;
  }

  // Lane i takes row i. The low 32 bits will do: they mislead only if the target is out of range,
  // and then the row's sums go unused.
  [[nodiscard]] __device__ const unsigned* target_of_lane(const Place& at) const {
    const unsigned row = at.row + min(device::lane_index(), at.rows - 1);
    return static_cast<const unsigned*>(chunk_.labels.target.data) + row * target_stride_;
  }

  __device__ void fill_outside(Patch& patch, float filler) const {
    const int columns = columns_from(patch.places[0]);
    for_each(patch, [&](float& z, int strip, Strip::Index i) {
      if (column_of(strip, i) >= columns) z = filler;
    });
  }

  // `of_lane` counts from the patch's first column.
  __device__ void take_out_targets(Patch& patch, unsigned of_lane) const {
    const Place& at = patch.places[0];
    const unsigned targets[] = {__shfl_sync(device::kAllLanes, of_lane, device::fragment_row(0)),
                                __shfl_sync(device::kAllLanes, of_lane, device::fragment_row(1))};
    Rows found;
    for_each(patch, [&](float& z, int strip, Strip::Index i) {
      if (column_of(strip, i) != static_cast<int>(targets[i.half])) return;
      found.of[i.half] = z;
      z = -INFINITY;
    });
    found = found.summed();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = device::fragment_row(half);
      if (targets[half] < kPatchColumns && row < at.rows && device::lane_index() % 4 == 0)
        chunk_.target_logits[at.row + row] = found.of[half];
    }
  }

  template <typename Io>
  __device__ __forceinline__ void report_weighted_sums(Patch patch, Io& io) const {
    if (const Matrix& weights = chunk_.labels.class_weight) {
      ColumnEntries<2> entries;
      entries.load(weights, patch);
      io.with_columns(patch, entries, weights.dtype, [](float& z, float weight) { z *= weight; });
    }
    if (columns_from(patch.places[0]) < kPatchColumns) fill_outside(patch, 0);
    Rows sums;
    for_each(patch, [&](float& z, int, Strip::Index i) { sums.of[i.half] += z; });
    report(sums.summed(), chunk_.weighted_sums, patch.places[0]);
  }

  __device__ static Rows largest_of(Patch& patch) {
    Rows largest{{-FLT_MAX, -FLT_MAX}};
    for_each(patch, [&](float& z, int, Strip::Index i) {
      largest.of[i.half] = fmaxf(largest.of[i.half], z);
    });
    return {{device::quad_max(largest.of[0]), device::quad_max(largest.of[1])}};
  }

  // Two of the four lanes that share the rows write one each.
  __device__ void report(const Rows& values, float* table, const Place& at) const {
    const int half = device::lane_index() % 4;
    const int row = device::fragment_row(half);  // past the strip for the other two
    device::store_if(row < at.rows,
                     table + chunk_.patch_start(at.column / kPatchColumns) + at.row + row,
                     __float_as_uint(half == 0 ? values.of[0] : values.of[1]));
  }

  // G has room for its last patch, and so takes no narrow stores.
  template <typename Io>
  __device__ void write_whole(Patch patch, Io& io) const {
    for (Place& place : patch.places) place.columns = Strip::kColumns;
    __builtin_assume(gradient_.matrix.dtype != DType::float32);
    io.write(gradient_, patch);
  }

  Destination gradient_;
  Chunk chunk_;
  std::int64_t target_stride_;  // in 32 bits
  bool writes_logits_;
};

}  // namespace merganser::matmul::loss
