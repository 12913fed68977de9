#pragma once

#include "device/pipeline.cuh"
#include "device/tma.cuh"
#include "gemm/epilogue/strip_io.cuh"
#include "gemm/portable/warp_product.cuh"
#include "gemm/refusals.h"

// The sm120 tier's main loop: one thread fills a ring of stages by TMA, and warps multiply them.
// There is no room for the epilogue's slots beside the ring, so after each tile they take one turn
// in it, while the other stages already fill for the next tile.
namespace merganser::matmul::portable::geforce {

inline constexpr int kSlots = 4;

template <typename Shape>
struct Turn {
  union {
    Stage<Shape> stage;
    Slot slots[Shape::kWarps][kSlots];
  };
  device::Handover<> filled;
  device::Handover<device::Reader::async_units> emptied;
};

template <typename Shape>
struct Ring {
  static constexpr int kTurns = kMaxSharedBytes / sizeof(Turn<Shape>);
  using Cursor = device::RingCursor<Turn<Shape>, kTurns>;

  Turn<Shape> turns[kTurns];

  // By one thread, before a __syncthreads.
  __device__ void init() {
    for (auto& turn : turns) {
      turn.filled.init_for_threads(1);
      turn.emptied.init(Shape::kWarps);
    }
  }
};

// An operand as TMA sees it, for a tile of kRows.
template <int kRows>
class Source {
 public:
  Source(const Product& product, const Matrix& matrix, int rows, Major major)
      : map_{}, major_(major), batched_{matrix.stride[0] != 0, matrix.stride[1] != 0} {
    if (product.k == 0) return;
    const bool along_depth = major == Major::depth;
    map_ = gpu::make_tensor_map(
        as_stored(matrix, major),
        {batched_[0] ? product.batches[0] : 1, batched_[1] ? product.batches[1] : 1,
         along_depth ? rows : product.k, along_depth ? product.k : rows},
        {1, 1, box_lines(), kLineBytes / size_of(matrix.dtype)}, gpu::Swizzle::rows_of_128_bytes);
  }

  __device__ void load(const int (&batch)[2], const Rows& rows, int depth,
                       OperandTile<kRows, kLineBytes>& to, std::uint32_t barrier) const {
    const bool along_depth = major_ == Major::depth;
    for (int line = 0; line < kRows; line += box_lines()) {
      const int row = rows.at<kRows>(line);
      device::tma::load(to.bytes + line * kLineBytes, map_,
                        {{batched_[0] ? batch[0] : 0, batched_[1] ? batch[1] : 0,
                          along_depth ? row : depth, along_depth ? depth : row}},
                        barrier);
    }
  }

 private:
  // A box is half of the tile, or one panel.
  [[nodiscard]] __host__ __device__ int box_lines() const {
    return major_ == Major::depth ? kRows / 2 : OperandTile<kRows, kLineBytes>::kPanelRows;
  }

  CUtensorMap map_;
  Major major_;
  bool batched_[2];
};

template <typename Shape>
struct Sources {
  Source<Shape::kRows> a;
  Source<Shape::kColumns> b;

  explicit Sources(const Plan& plan)
      : a(plan.product, plan.product.a, plan.product.m, plan.a.major),
        b(plan.product, plan.product.b, plan.product.n, plan.b.major) {}
};

// By one thread.
template <typename Shape>
__device__ void produce(const Sources<Shape>& sources, DType dtype, const Work& work,
                        typename Ring<Shape>::Cursor& turn) {
  const int steps = Stage<Shape>::steps(dtype, work);
  for (int step = 0; step < steps; ++step, turn.advance()) {
    turn->emptied.wait(turn.lap().previous());
    const std::uint32_t barrier = turn->filled.arrive_expecting(sizeof(Stage<Shape>));
    const int depth = step * Stage<Shape>::depth(dtype);
    sources.a.load(work.batch, work.a, depth, turn->stage.a, barrier);
    sources.b.load(work.batch, work.b, depth, turn->stage.b, barrier);
  }
  turn->emptied.wait(turn.lap().previous());
  turn->filled.arrive_expecting(0);
  turn.advance();
}

// By each of the other warps.
template <typename Shape, typename Epilogue>
__device__ __forceinline__ void consume(const Plan& plan, const Work& work,
                                        const Epilogue& epilogue, int warp,
                                        typename Ring<Shape>::Cursor& turn) {
  WarpTile<Shape> tile(work, plan.product.pairs_halves, warp);
  tile.prefetch(epilogue);
  WarpProduct<Shape> product(plan, tile);
  const int steps = Stage<Shape>::steps(plan.product.a.dtype, work);
  with_format(plan, [&](auto format) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, turn.advance()) {
      turn->filled.wait(turn.lap());
      product.add(format, turn->stage, step);
      turn->emptied.signal();
    }
  });
  turn->filled.wait(turn.lap());
  tile.finish(epilogue, StripIo<Tier::sm120, kSlots>(turn->slots[warp]));
  turn->emptied.signal();
  turn.advance();
}

}  // namespace merganser::matmul::portable::geforce
