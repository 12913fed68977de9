#include <bit>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "gemm/fp8/pieces.cuh"

// Rows, groups and blocks stay in registers between their maximum and their values, so x is read
// once. One scale for the tensor takes a pass of its own first.
namespace merganser::fp8 {
namespace {

constexpr int kThreads = 256;
template <typename T>
constexpr int kResidentBlocks = sizeof(T) == 2 ? 3 : 2;
constexpr int kGroupLanes = kScaleBlock / kPieceColumns;
static_assert(kThreads * kPieces == kScaleBlock * kGroupLanes, "a block holds 128 groups");

// The largest value in each team of neighbouring threads, whose size is a power of two. Every
// thread calls it, and with teams of several warps only once.
__device__ std::uint32_t team_max(std::uint32_t value, int team) {
  for (int distance = 1; distance < min(team, kWarpSize); distance *= 2)
    value = max(value, __shfl_xor_sync(device::kAllLanes, value, distance));
  if (team <= kWarpSize) return value;
  __shared__ std::uint32_t of_warps[kThreads / kWarpSize];
  const unsigned warp = threadIdx.x / kWarpSize;
  if (device::lane_index() == 0) of_warps[warp] = value;
  __syncthreads();
  for (int other = 1; other < team / kWarpSize; ++other) value = max(value, of_warps[warp ^ other]);
  return value;
}

// Divides x into sets of 128 groups: a block of 128 x 128, or else groups that follow each other.
class Sets {
 public:
  explicit Sets(const QuantizeProblem& p) : blocks_(p.granularity == Granularity::block) {
    const int across = ceil_div(p.columns, kScaleBlock);
    const int down = blocks_ ? ceil_div(p.rows, kScaleBlock) : p.rows;
    by_across_ = Divisor(across);
    by_down_ = Divisor(down);
    units_ = p.batches * down * across;
  }

  [[nodiscard]] __host__ __device__ unsigned count() const {
    return blocks_ ? units_ : ceil_div<unsigned>(units_, kScaleBlock);
  }

  // One of this thread's pieces.
  [[nodiscard]] __device__ Spot spot(const QuantizeProblem& p, unsigned set, int piece) const {
    const unsigned group = (piece * kThreads + threadIdx.x) / kGroupLanes;
    const unsigned unit = blocks_ ? set : set * kScaleBlock + group;
    const unsigned line = by_across_.quotient(unit);
    const int down = by_down_.remainder(line);
    const int row = blocks_ ? down * kScaleBlock + group : down;
    const int column =
        by_across_.remainder(unit) * kScaleBlock + threadIdx.x % kGroupLanes * kPieceColumns;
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
  std::uint32_t* largest;
  unsigned count;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_largest_kernel(const QuantizeProblem p, const Sets sets, const Partials partials) {
  std::uint32_t largest = 0;
  for (unsigned set = blockIdx.x; set < sets.count(); set += gridDim.x) {
    Pieces<T> pieces;
    pieces.load(p, [&](int i) { return sets.spot(p, set, i); });
    largest = max(largest, pieces.largest());
  }
  largest = team_max(largest, kThreads);
  if (threadIdx.x == 0) partials.largest[blockIdx.x] = largest;
}

// A block for each set. They go backwards, to start with what the pass before left in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_sets_kernel(const QuantizeProblem p, const Sets sets, const Partials partials) {
  Pieces<T> pieces;
  pieces.load(p, [&](int i) { return sets.spot(p, gridDim.x - 1 - blockIdx.x, i); });

  if (p.granularity == Granularity::group) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Quantizer quantizer(team_max(pieces.largest(i), kGroupLanes));
      const Spot& at = pieces.spot(i);
      if (threadIdx.x % kGroupLanes == 0 && at.columns > 0)
        *p.scales.at<float>(at.batch, at.row, at.column / kScaleBlock) = quantizer.scale();
      pieces.store(p, i, quantizer);
    }
    return;
  }

  const bool own_scale = p.granularity == Granularity::block;
  std::uint32_t largest = own_scale ? pieces.largest() : 0;
  for (unsigned i = threadIdx.x; i < partials.count; i += kThreads)
    largest = max(largest, partials.largest[i]);
  const Quantizer quantizer(team_max(largest, kThreads));
  if (threadIdx.x == 0 && (own_scale || blockIdx.x == 0)) {
    const Spot& at = pieces.spot(0);
    *p.scales.at<float>(at.batch, at.row / kScaleBlock, at.column / kScaleBlock) =
        quantizer.scale();
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces.store(p, i, quantizer);
}

// A team of threads for each row. One that is too long for their registers is read twice.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    fp8_rows_kernel(const QuantizeProblem p, const Divisor by_rows, const int team) {
  const unsigned line = blockIdx.x * (kThreads / team) + threadIdx.x / team;
  const int batch = by_rows.quotient(line);
  const int row = by_rows.remainder(line);
  const unsigned member = threadIdx.x % team;
  const unsigned columns = batch < p.batches ? p.columns : 0;
  const unsigned span = team * kPieces * kPieceColumns;

  Pieces<T> pieces;
  const auto load = [&](unsigned first) {
    pieces.load(p, [&](int i) {
      const unsigned column = min(first + (i * team + member) * kPieceColumns, columns);
      return Spot{batch, row, static_cast<int>(column), static_cast<int>(columns - column)};
    });
  };
  // The second sweep goes back from where the first ends.
  std::uint32_t largest = 0;
  unsigned first = 0;
  for (;; first += span) {
    load(first);
    largest = max(largest, pieces.largest());
    if (first + span >= columns) break;
  }
  const Quantizer quantizer(team_max(largest, team));
  if (member == 0 && batch < p.batches) *p.scales.at<float>(batch, row) = quantizer.scale();
  for (;; load(first -= span)) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces.store(p, i, quantizer);
    if (first == 0) break;
  }
}

template <typename T>
void quantize_rows(const QuantizeProblem& p, const Context& context) {
  const unsigned lines = p.batches * p.rows;
  if (lines == 0) return;
  // Few rows spread over more threads. A team takes at least a line of 128 bytes where it can.
  const unsigned pieces = ceil_div(p.columns, kPieceColumns);
  const bool few = lines < 4U * device_info(context.device).multiprocessors;
  const unsigned wanted =
      few ? pieces : std::max(ceil_div<unsigned>(pieces, kPieces), std::min(pieces, 4U));
  const unsigned team = std::min<unsigned>(std::bit_ceil(wanted), kThreads);
  device::launch(fp8_rows_kernel<T>, {ceil_div(lines, kThreads / team), kThreads}, context, p,
                 Divisor(p.rows), team);
}

template <typename T>
void quantize(const QuantizeProblem& p, const Context& context) {
  if (p.granularity == Granularity::row) return quantize_rows<T>(p, context);
  const Sets sets(p);
  unsigned blocks = sets.count();
  Partials partials{};
  if (p.granularity == Granularity::tensor) {
    blocks = std::max(blocks, 1U);  // an empty tensor has a scale too
    partials = {static_cast<std::uint32_t*>(context.workspace),
                std::min<unsigned>(blocks, QuantizeProblem::kMaxPartials)};
    device::launch(fp8_largest_kernel<T>, {partials.count, kThreads}, context, p, sets, partials);
  }
  if (blocks > 0)
    device::launch(fp8_sets_kernel<T>, {blocks, kThreads}, context, p, sets, partials);
}

}  // namespace

void run_on_gpu(const QuantizeProblem& problem, const Context& context) {
  if (problem.x.dtype == DType::float32) return quantize<float>(problem, context);
  device::dispatch_16_bit(
      problem.x.dtype, [&]<typename T>(std::type_identity<T>) { quantize<T>(problem, context); });
}

}  // namespace merganser::fp8
