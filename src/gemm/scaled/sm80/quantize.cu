#include <bit>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/math.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "gemm/scaled/quantize.h"
#include "gemm/scaled/quantizer.h"

// Rows, groups and blocks stay in registers between their maximum and their values, so x is read
// once. One scale for the tensor takes a pass of its own first.
namespace merganser::fp8 {
namespace {

// A thread of the quantiser holds a few segments of rows, each of which becomes 16 bytes.
constexpr int kSegmentColumns = 2 * kVectorWidth;
constexpr int kSegments = 4;

// Where a segment starts.
struct Position {
  int batch;
  int row;
  int column;
  int columns;  // how many are left in its row; 0 or less if it lies outside
};

// What lies outside x counts as zero.
template <typename T>
class ThreadSlice {
 public:
  // position_of(i) gives each segment's Position.
  template <typename PositionOf>
  __device__ void load(const QuantizeProblem& p, PositionOf&& position_of) {
    const bool aligned = p.x.rows_aligned(16);
    bool complete = true;
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const Position at = positions_[i] = position_of(i);
      const bool whole = aligned && at.columns >= kSegmentColumns;
      complete = complete && (whole || at.columns <= 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        vectors_[i][half] = {};
        // The two halves share their sectors, which L1 must keep between them.
        device::load_aligned_if<device::Reuse::often>(
            whole, vectors_[i][half], p.x.at<T>(at.batch, at.row, at.column) + half * kVectorWidth);
      }
    }
    if (complete) return;
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      if (!aligned || positions_[i].columns < kSegmentColumns) load_elements(p.x, i);
    }
  }

  [[nodiscard]] __device__ const Position& position(int i) const { return positions_[i]; }

  // As magnitude_bits.
  [[nodiscard]] __device__ std::uint32_t amax(int i) const {
    float least = 0;
#pragma unroll
    for (int j = 0; j < kSegmentColumns; ++j)
      least = device::min_keeping_nan(least, -fabsf(element(i, j)));
    return magnitude_bits(least);
  }
  [[nodiscard]] __device__ std::uint32_t amax() const {
    std::uint32_t result = 0;
#pragma unroll
    for (int i = 0; i < kSegments; ++i) result = max(result, amax(i));
    return result;
  }

  __device__ void store(const QuantizeProblem& p, int i, const Quantizer& quantizer) const {
    const Position& at = positions_[i];
    if (at.columns <= 0) return;
    const auto word = [&](int j) {
      return quantizer.values(element(i, j), element(i, j + 1), element(i, j + 2),
                              element(i, j + 3));
    };
    uint4 bytes{word(0), word(4), word(8), word(12)};
    auto* to = p.values.at<std::uint8_t>(at.batch, at.row, at.column);
    if (at.columns >= kSegmentColumns && p.values.rows_aligned(16)) {
      *reinterpret_cast<uint4*>(to) = bytes;
      return;
    }
#pragma unroll 1
    for (int j = 0; j < min(at.columns, kSegmentColumns); ++j, to += p.values.stride[2]) {
      *to = bytes.x;
      bytes = {__funnelshift_r(bytes.x, bytes.y, 8), __funnelshift_r(bytes.y, bytes.z, 8),
               __funnelshift_r(bytes.z, bytes.w, 8), bytes.w >> 8};
    }
  }

 private:
  [[nodiscard]] __device__ float element(int i, int j) const {
    return vectors_[i][j / kVectorWidth][j % kVectorWidth];
  }

  __device__ void load_elements(const View<3>& x, int i) {
    const Position& at = positions_[i];
    const T* from = x.at<T>(at.batch, at.row, at.column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      vectors_[i][half] = device::Vector<T>::from([&](int j) {
        const int column = half * kVectorWidth + j;
        return column < at.columns ? static_cast<float>(from[column * x.stride[2]]) : 0.0F;
      });
    }
  }

  Position positions_[kSegments];
  device::Vector<T> vectors_[kSegments][2];
};

constexpr int kThreads = 256;
template <typename T>
constexpr int kResidentBlocks = sizeof(T) == 2 ? 3 : 2;
constexpr int kGroupLanes = kScaleBlock / kSegmentColumns;
static_assert(kThreads * kSegments == kScaleBlock * kGroupLanes, "a block holds 128 groups");

// The largest value in each run of so many neighbouring threads, a power of two. Every thread calls
// it, and with runs of several warps only once.
__device__ std::uint32_t max_over_threads(std::uint32_t value, int threads) {
  value = device::warp_reduce(value, [](auto a, auto b) { return max(a, b); }, threads);
  if (threads <= kWarpSize) return value;
  __shared__ std::uint32_t of_warps[kThreads / kWarpSize];
  const unsigned warp = threadIdx.x / kWarpSize;
  if (device::lane_index() == 0) of_warps[warp] = value;
  __syncthreads();
  for (int other = 1; other < threads / kWarpSize; ++other)
    value = max(value, of_warps[warp ^ other]);
  return value;
}

// Divides x into tiles of 128 groups: a block of 128 x 128, or else groups that follow each other.
class Tiles {
 public:
  explicit Tiles(const QuantizeProblem& p) : blocks_(p.granularity == Granularity::block) {
    const int across = ceil_div(p.columns, kScaleBlock);
    const int down = blocks_ ? ceil_div(p.rows, kScaleBlock) : p.rows;
    by_across_ = Divisor(across);
    by_down_ = Divisor(down);
    units_ = p.batches * down * across;
  }

  [[nodiscard]] __host__ __device__ unsigned count() const {
    return blocks_ ? units_ : ceil_div<unsigned>(units_, kScaleBlock);
  }

  // One of this thread's segments.
  [[nodiscard]] __device__ Position position(const QuantizeProblem& p, unsigned tile,
                                             int segment) const {
    const unsigned group = (segment * kThreads + threadIdx.x) / kGroupLanes;
    const unsigned unit = blocks_ ? tile : tile * kScaleBlock + group;
    const unsigned line = by_across_.quotient(unit);
    const int down = by_down_.remainder(line);
    const int row = blocks_ ? down * kScaleBlock + group : down;
    const int column =
        by_across_.remainder(unit) * kScaleBlock + threadIdx.x % kGroupLanes * kSegmentColumns;
    return {static_cast<int>(by_down_.quotient(line)), row, column,
            unit < units_ && row < p.rows ? p.columns - column : 0};
  }

 private:
  bool blocks_;
  Divisor by_across_;
  Divisor by_down_;
  unsigned units_;  // blocks or groups
};

struct Partials {
  std::uint32_t* amax;
  unsigned count;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_amax_kernel(const QuantizeProblem p, const Tiles tiles, const Partials partials) {
  std::uint32_t amax = 0;
  for (unsigned tile = blockIdx.x; tile < tiles.count(); tile += gridDim.x) {
    ThreadSlice<T> slice;
    slice.load(p, [&](int i) { return tiles.position(p, tile, i); });
    amax = max(amax, slice.amax());
  }
  amax = max_over_threads(amax, kThreads);
  if (threadIdx.x == 0) partials.amax[blockIdx.x] = amax;
}

// A block for each tile. They go backwards, to start with what the pass before left in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_tiles_kernel(const QuantizeProblem p, const Tiles tiles, const Partials partials) {
  ThreadSlice<T> slice;
  slice.load(p, [&](int i) { return tiles.position(p, gridDim.x - 1 - blockIdx.x, i); });

  if (p.granularity == Granularity::group) {
#pragma unroll
    for (int i = 0; i < kSegments; ++i) {
      const Quantizer quantizer(max_over_threads(slice.amax(i), kGroupLanes));
      const Position& at = slice.position(i);
      if (threadIdx.x % kGroupLanes == 0 && at.columns > 0)
        *p.scales.at<float>(at.batch, at.row, at.column / kScaleBlock) = quantizer.scale();
      slice.store(p, i, quantizer);
    }
    return;
  }

  const bool own_scale = p.granularity == Granularity::block;
  std::uint32_t amax = own_scale ? slice.amax() : 0;
  for (unsigned i = threadIdx.x; i < partials.count; i += kThreads)
    amax = max(amax, partials.amax[i]);
  const Quantizer quantizer(max_over_threads(amax, kThreads));
  if (threadIdx.x == 0 && (own_scale || blockIdx.x == 0)) {
    const Position& at = slice.position(0);
    *p.scales.at<float>(at.batch, at.row / kScaleBlock, at.column / kScaleBlock) =
        quantizer.scale();
  }
#pragma unroll
  for (int i = 0; i < kSegments; ++i) slice.store(p, i, quantizer);
}

// `row_threads` threads take each row. One that is too long for their registers is read twice.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_rows_kernel(const QuantizeProblem p, const Divisor by_rows, const int row_threads) {
  const unsigned line = blockIdx.x * (kThreads / row_threads) + threadIdx.x / row_threads;
  const int batch = by_rows.quotient(line);
  const int row = by_rows.remainder(line);
  const unsigned member = threadIdx.x % row_threads;
  const unsigned columns = batch < p.batches ? p.columns : 0;
  const unsigned span = row_threads * kSegments * kSegmentColumns;

  ThreadSlice<T> slice;
  const auto load = [&](unsigned first) {
    slice.load(p, [&](int i) {
      const unsigned column = min(first + (i * row_threads + member) * kSegmentColumns, columns);
      return Position{batch, row, static_cast<int>(column), static_cast<int>(columns - column)};
    });
  };
  // The second sweep goes back from where the first ends.
  std::uint32_t amax = 0;
  unsigned first = 0;
  for (;; first += span) {
    load(first);
    amax = max(amax, slice.amax());
    if (first + span >= columns) break;
  }
  const Quantizer quantizer(max_over_threads(amax, row_threads));
  if (member == 0 && batch < p.batches) *p.scales.at<float>(batch, row) = quantizer.scale();
  for (;; load(first -= span)) {
#pragma unroll
    for (int i = 0; i < kSegments; ++i) slice.store(p, i, quantizer);
    if (first == 0) break;
  }
}

template <typename T>
void quantize_rows(const QuantizeProblem& p, const Context& context) {
  const unsigned lines = p.batches * p.rows;
  if (lines == 0) return;
  // Few rows spread over more threads. A row's threads take at least a line of 128 bytes where they
  // can.
  const unsigned segments = ceil_div(p.columns, kSegmentColumns);
  const bool few = lines < 4U * device_info(context.device).multiprocessors;
  const unsigned wanted =
      few ? segments : std::max(ceil_div<unsigned>(segments, kSegments), std::min(segments, 4U));
  const unsigned row_threads = std::min<unsigned>(std::bit_ceil(wanted), kThreads);
  device::launch(fp8_rows_kernel<T>, {ceil_div(lines, kThreads / row_threads), kThreads}, context,
                 p, Divisor(p.rows), row_threads);
}

template <typename T>
void quantize(const QuantizeProblem& p, const Context& context) {
  if (p.granularity == Granularity::row) return quantize_rows<T>(p, context);
  const Tiles tiles(p);
  unsigned blocks = tiles.count();
  Partials partials{};
  if (p.granularity == Granularity::tensor) {
    blocks = std::max(blocks, 1U);  // an empty tensor has a scale too
    partials = {static_cast<std::uint32_t*>(context.workspace),
                std::min<unsigned>(blocks, QuantizeProblem::kMaxPartials)};
    device::launch(fp8_amax_kernel<T>, {partials.count, kThreads}, context, p, tiles, partials);
  }
  if (blocks > 0)
    device::launch(fp8_tiles_kernel<T>, {blocks, kThreads}, context, p, tiles, partials);
}

}  // namespace

void run_on_gpu(const QuantizeProblem& problem, const Context& context) {
  if (problem.x.dtype == DType::float32) return quantize<float>(problem, context);
  device::dispatch_16_bit(
      problem.x.dtype, [&]<typename T>(std::type_identity<T>) { quantize<T>(problem, context); });
}

}  // namespace merganser::fp8
