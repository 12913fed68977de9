#include "attention/masks/problem.h"
#include "device/launch.cuh"
#include "device/warp.cuh"

namespace merganser::attention::masks::sm80 {
namespace {

using device::kAllLanes;

constexpr int kWarps = 4;
constexpr int kSquares = kBitmapRowWords * kBitmapRowWords;  // of 32 x 32 in a block

__device__ int count_below(unsigned ballot) {
  return __popc(ballot & ((1U << device::lane_index()) - 1));
}

// A thread block for each bitmap, and a warp for each square of it. A lane reads one key's column,
// which gives that key's word, and the ballots give the queries'.
__global__ void __launch_bounds__(kSquares* kWarpSize)
    mask_bitmaps_kernel(const __grid_constant__ Problem p, Kind* kinds) {
  const int bitmap = static_cast<int>(blockIdx.x);
  const int lane = device::lane_index();
  const int query_word = device::warp_index() / kBitmapRowWords;
  const int key_word = device::warp_index() % kBitmapRowWords;
  const int key = key_word * kWarpSize + lane;
  const Problem::Block block = p.block(bitmap);

  std::uint32_t of_key = 0;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i)
    of_key |= std::uint32_t{p.is_set(block, query_word * kWarpSize + i, key)} << i;
  std::uint32_t of_query = 0;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) {
    const unsigned row = __ballot_sync(kAllLanes, (of_key >> i & 1) != 0);
    if (lane == i) of_query = row;
  }

  std::uint32_t* words = p.bitmaps + std::int64_t{2} * bitmap * kBitmapWords;
  words[(query_word * kWarpSize + lane) * kBitmapRowWords + key_word] = of_query;
  words[kBitmapWords + key * kBitmapRowWords + query_word] = of_key;
  const bool any = __syncthreads_or(of_key != 0) != 0;
  const bool all = __syncthreads_and(of_key == ~0U) != 0;
  if (threadIdx.x == 0) kinds[bitmap] = all ? Kind::full : (any ? Kind::partial : Kind::empty);
}

// The kernels below give each warp one item, and the two sides lie along the grid's y.
__device__ int warp_item() { return static_cast<int>(blockIdx.x) * kWarps + device::warp_index(); }
__device__ Rows own_side() { return static_cast<Rows>(blockIdx.y); }

// A warp for each list.
__global__ void mask_lists_kernel(const __grid_constant__ Problem p, const Kind* kinds) {
  const Rows side = own_side();
  const int row = warp_item();
  const int blocks = p.shape.blocks(side);
  const int others = p.shape.blocks(other(side));
  if (row >= p.planes() * blocks) return;
  const int start = p.first_entry(side, row / blocks, row % blocks);
  int count = 0;
  for (int first = 0; first < others; first += kWarpSize) {
    const int theirs = first + device::lane_index();
    const int bitmap = p.bitmap(side, row / blocks, row % blocks, theirs);
    const Kind kind = theirs < others ? kinds[bitmap] : Kind::empty;
    const unsigned kept = __ballot_sync(kAllLanes, kind != Kind::empty);
    if (kind != Kind::empty) p.write_entry(start + count + count_below(kept), theirs, bitmap, kind);
    count += __popc(kept);
  }
  for (int spare = count + device::lane_index(); spare < others; spare += kWarpSize)
    p.write_entry(start + spare, 0, 0, Kind::empty);
  if (device::lane_index() == 0) {
    p.list(side, row)[0] = start;
    p.list(side, row)[1] = count;
  }
}

// A stable counting sort, with a warp for each length that a list can have.
__global__ void mask_schedule_kernel(const __grid_constant__ Problem p) {
  const Rows side = own_side();
  const int length = warp_item();
  if (length > p.shape.blocks(other(side))) return;
  const int rows = p.planes() * p.shape.blocks(side);
  const auto length_of = [&](int row) { return row < rows ? __ldg(p.list(side, row) + 1) : -1; };

  int longer = 0;
#pragma unroll 4
  for (int row = device::lane_index(); row < rows; row += kWarpSize)
    longer += length_of(row) > length ? 1 : 0;
  int rank = __reduce_add_sync(kAllLanes, longer);
  for (int first = 0; first < rows; first += kWarpSize) {
    const int row = first + device::lane_index();
    const bool mine = length_of(row) == length;
    const unsigned equal = __ballot_sync(kAllLanes, mine);
    if (mine) p.list(side, rank + count_below(equal))[2] = row;
    rank += __popc(equal);
  }
}

device::LaunchShape warps_on_each_side(int items) {
  return {dim3(ceil_div(items, kWarps), 2), dim3(kWarps * kWarpSize)};
}

}  // namespace

void run(const Problem& p, const Context& context) {
  const int most_blocks = std::max(p.shape.query_blocks, p.shape.key_blocks);
  auto* kinds = static_cast<Kind*>(context.workspace);
  if (p.shape.bitmap_count > 0) {
    device::launch(mask_bitmaps_kernel, {dim3(p.shape.bitmap_count), dim3(kSquares * kWarpSize)},
                   context, p, kinds);
  }
  if (p.planes() == 0 || most_blocks == 0) return;
  device::launch(mask_lists_kernel, warps_on_each_side(p.planes() * most_blocks), context, p,
                 kinds);
  device::launch(mask_schedule_kernel, warps_on_each_side(most_blocks + 1), context, p);
}

}  // namespace merganser::attention::masks::sm80
