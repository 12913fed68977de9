#include <algorithm>
#include <bit>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "moe/routing/problem.h"

// A row of x is wanted many times, far apart, and x may be larger than L2. So the blocks go through
// all slots for one panel of columns before the next. That panel of x stays in L2, since the
// stores ask to be evicted first, and x comes from DRAM once.
namespace merganser::routing {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kSlotsPerThread = 4;
// An H100 keeps what all its SMs read in both halves of its 50 MB.
constexpr std::int64_t kPanelBytes = 4 << 20;

template <typename Word>
__device__ Word repeated(std::uint32_t bits) {
  if constexpr (std::is_same_v<Word, uint4>) {
    return {bits, bits, bits, bits};
  } else {
    return static_cast<Word>(bits);
  }
}

// A block is one panel wide. Columns and strides count Words.
template <typename Word>
__global__ void __launch_bounds__(kThreads)
    gather_rows_kernel(const __grid_constant__ GatherProblem p, const Divisor by_panel) {
  const unsigned column = by_panel.quotient(blockIdx.x) * blockDim.x + threadIdx.x;
  const int first =
      static_cast<int>(by_panel.remainder(blockIdx.x) * blockDim.y + threadIdx.y) * kSlotsPerThread;
  if (column >= p.columns) return;
  int rows[kSlotsPerThread];
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i)
    rows[i] = named_row(p.rows, p.indices, min(first + i, p.slots - 1));
  const Word* from = p.x.at<Word>(0, column);
  Word words[kSlotsPerThread];
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i) {
    words[i] = repeated<Word>(rows[i] == kBadRow ? kNanBits : 0);
    if (rows[i] >= 0) words[i] = __ldg(from + p.x.offset(rows[i]));
  }
  Word* to = p.out.at<Word>(first, column);
#pragma unroll
  for (int i = 0; i < kSlotsPerThread; ++i) {
    if (first + i < p.slots) __stcs(to + p.out.offset(i), words[i]);
  }
}

// In words: a warp at least, unless rows are narrower.
int panel_width(const GatherProblem& p, int word_bytes) {
  const std::int64_t fitting = kPanelBytes / word_bytes / std::max(p.rows, 1);
  // Narrow panels cost DRAM some speed, which only rows that are found in L2 again repay.
  const bool repays = p.slots > p.rows && 4 * fitting >= kWarpSize;
  const unsigned wanted =
      repays ? std::clamp<std::int64_t>(fitting, kWarpSize, kThreads) : kThreads;
  return static_cast<int>(std::min(std::bit_floor(wanted), std::bit_ceil<unsigned>(p.columns)));
}

template <typename Word>
void launch_gather(GatherProblem p, const Context& context) {
  const int elements = static_cast<int>(sizeof(Word)) / size_of(p.x.dtype);
  p.columns /= elements;
  p.x.stride[0] /= elements;
  p.out.stride[0] /= elements;
  const int width = panel_width(p, sizeof(Word));
  const int height = kThreads / width;
  const int blocks_per_panel = ceil_div(p.slots, height * kSlotsPerThread);
  launch(gather_rows_kernel<Word>,
         {.blocks = dim3(blocks_per_panel * ceil_div(p.columns, width)),
          .threads = dim3(width, height)},
         context, p, Divisor(blocks_per_panel));
}

}  // namespace

void run_on_gpu(const GatherProblem& p, const Context& context) {
  if (p.slots == 0 || p.columns == 0) return;
  const auto moves = [&](int bytes) {
    const int elements = bytes / size_of(p.x.dtype);
    return elements == 1 ||
           (p.columns % elements == 0 && p.x.rows_aligned(bytes) && p.out.rows_aligned(bytes));
  };
  if (moves(sizeof(uint4))) return launch_gather<uint4>(p, context);
  if (moves(sizeof(std::uint32_t))) return launch_gather<std::uint32_t>(p, context);
  launch_gather<std::uint16_t>(p, context);
}

}  // namespace merganser::routing
