#pragma once

#include "device/launch.cuh"
#include "device/pipeline.cuh"
#include "device/sm90/tma.cuh"
#include "gemm/common/refusals.h"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/mainloop/sm80/consumer.cuh"

// The sm120 tier's main loop: a producer thread fills a pipeline by TMA, and consumer warps
// multiply. There is no room for the epilogue's staging buffers beside the pipeline, so after each
// tile they take one of its stages, while the other stages already fill for the next tile.
namespace merganser::matmul::sm120 {

using namespace sm80;  // the stages and the warps' MMAs

inline constexpr int kStagingBuffers = 4;

template <typename Shape>
struct StageData {
  union {
    Stage<Shape> stage;
    StagingBuffer staging[Shape::kWarps][kStagingBuffers];
  };
};

template <typename Shape>
struct PipelineStage : StageData<Shape>, device::StageBarriers<device::Proxy::async> {};

template <typename Shape>
struct SharedStorage {
  static constexpr int kStages = kMaxSharedBytes / sizeof(PipelineStage<Shape>);
  using State = device::PipelineState<PipelineStage<Shape>, kStages>;

  PipelineStage<Shape> stages[kStages];

  // By one thread, before a __syncthreads.
  __device__ void init() {
    for (auto& stage : stages) stage.init(1, Shape::kWarps * kWarpSize);
  }
};

// An operand as TMA sees it, for a tile of kRows.
template <int kRows>
class TmaOperand {
 public:
  TmaOperand(const Product& product, const Matrix& matrix, int rows, Major major)
      : map_{}, major_(major), batched_{matrix.stride[0] != 0, matrix.stride[1] != 0} {
    if (product.k == 0) return;
    const bool k_major = major == Major::k;
    map_ = gpu::make_tensor_map(
        as_stored(matrix, major),
        {batched_[0] ? product.batches[0] : 1, batched_[1] ? product.batches[1] : 1,
         k_major ? rows : product.k, k_major ? product.k : rows},
        {1, 1, box_lines(), kLineBytes / size_of(matrix.dtype)}, gpu::Swizzle::rows_of_128_bytes);
  }

  __device__ void load(const int (&batch)[2], const TileRows& rows, int k,
                       OperandTile<kRows, kLineBytes>& to, std::uint32_t barrier) const {
    const bool k_major = major_ == Major::k;
    for (int line = 0; line < kRows; line += box_lines()) {
      const int row = rows.at<kRows>(line);
      device::tma::load(to.bytes + line * kLineBytes, map_,
                        {{batched_[0] ? batch[0] : 0, batched_[1] ? batch[1] : 0, k_major ? row : k,
                          k_major ? k : row}},
                        barrier);
    }
  }

 private:
  // A box is half of the tile, or one panel.
  [[nodiscard]] __host__ __device__ int box_lines() const {
    return major_ == Major::k ? kRows / 2 : OperandTile<kRows, kLineBytes>::kPanelRows;
  }

  CUtensorMap map_;
  Major major_;
  bool batched_[2];
};

template <typename Shape>
struct TmaOperands {
  TmaOperand<Shape::kRows> a;
  TmaOperand<Shape::kColumns> b;

  explicit TmaOperands(const Plan& plan)
      : a(plan.product, plan.product.a, plan.product.m, plan.a.major),
        b(plan.product, plan.product.b, plan.product.n, plan.b.major) {}
};

// By one thread.
template <typename Shape>
__device__ void produce(const TmaOperands<Shape>& operands, DType dtype, const WorkTile& work,
                        typename SharedStorage<Shape>::State& state) {
  const int k_tiles = Stage<Shape>::k_tiles(dtype, work);
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
    state.producer_acquire();
    const std::uint32_t barrier = state.producer_commit(sizeof(Stage<Shape>));
    const int k = k_tile * Stage<Shape>::tile_k(dtype);
    operands.a.load(work.batch, work.a, k, state->stage.a, barrier);
    operands.b.load(work.batch, work.b, k, state->stage.b, barrier);
  }
  state.producer_acquire();
  state.producer_commit(0);
  state.advance();
}

// By each of the other warps.
template <typename Shape, typename Epilogue>
__device__ __forceinline__ void consume(const Plan& plan, const WorkTile& work,
                                        const Epilogue& epilogue, int warp,
                                        typename SharedStorage<Shape>::State& state) {
  WarpTile<Shape> tile(work, plan.product.pairs_halves, warp);
  tile.prefetch(epilogue);
  WarpMma<Shape> warp_mma(plan, tile);
  const int k_tiles = Stage<Shape>::k_tiles(plan.product.a.dtype, work);
  with_format(plan, [&](auto format) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
      state.consumer_wait();
      warp_mma.add(format, state->stage, k_tile);
      state.consumer_release();
    }
  });
  state.consumer_wait();
  tile.finish(epilogue, StripIo<Tier::sm120, kStagingBuffers>(state->staging[warp]));
  state.consumer_release();
  state.advance();
}

// Persistent blocks stride over the tiles.
template <typename Shape, typename Epilogue>
__global__ void __launch_bounds__(Shape::kThreads + kWarpSize, 1)
    gemm_sm120_kernel(const __grid_constant__ Plan plan,
                      const __grid_constant__ TmaOperands<Shape> operands,
                      const __grid_constant__ Epilogue epilogue) {
  auto& storage = device::shared_storage<SharedStorage<Shape>>();
  if (threadIdx.x == 0) storage.init();
  __syncthreads();

  typename SharedStorage<Shape>::State state(storage.stages);
  const auto for_each_tile = [&](auto role) {
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < plan.scheduler.size(); index += gridDim.x)
      role(plan.scheduler.work(plan.product, index));
  };
  if (const int warp = device::warp_index(); warp < Shape::kWarps) {
    for_each_tile([&](const WorkTile& work) { consume<Shape>(plan, work, epilogue, warp, state); });
  } else if (device::elect_one()) {
    for_each_tile(
        [&](const WorkTile& work) { produce(operands, plan.product.a.dtype, work, state); });
  }
}

template <typename Shape, typename Epilogue>
void launch_tiles(const Plan& plan, const Epilogue& epilogue, const Context& context) {
  const unsigned blocks =
      std::min<unsigned>(plan.scheduler.size(), device_info(context.device).multiprocessors);
  device::launch(gemm_sm120_kernel<Shape, Epilogue>,
                 {blocks, Shape::kThreads + kWarpSize, sizeof(SharedStorage<Shape>)}, context, plan,
                 TmaOperands<Shape>(plan), epilogue);
}

template <typename Epilogue>
void launch(const Product& product, const Epilogue& epilogue, const Context& context) {
  if (product.empty()) return;
  const Plan plan = make_plan(product, Tier::sm120, device_info(context.device).multiprocessors);
  if (plan.size == TileSize::small) return sm120::launch_tiles<Small>(plan, epilogue, context);
  sm120::launch_tiles<Medium>(plan, epilogue, context);
}

}  // namespace merganser::matmul::sm120
