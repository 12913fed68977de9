#include "attention/dense/sm80/smem_operand.cuh"
#include "attention/dense_backward/sm80/query_terms.cuh"
#include "device/launch.cuh"

// The gradient of the bias, for every GPU tier. A thread block owns a square tile of it, and
// recomputes the scores of every tile that the bias is broadcast to, one after another.
namespace merganser::attention::dense_backward::sm80 {
namespace {

constexpr int kSide = kWarps * kFragmentSize;
using BiasTile = AccFragment[1][kSide / kFragmentSize];  // a warp's rows of one

// How the blocks share an axis that has so many batches, heads or tiles.
struct Axis {
  int size;
  bool summed;

  [[nodiscard]] MERGANSER_HOST_DEVICE int blocks() const { return summed ? 1 : size; }

  // A block's share. Takes this axis's digit off its number.
  __device__ Range take(unsigned& block) const {
    const auto own = static_cast<int>(block % blocks());
    block /= blocks();
    return summed ? Range{0, size} : Range{own, own + 1};
  }
};

struct Axes {
  Axis batches, heads, queries, keys;
};

template <typename T>
struct SharedStorage {
  union {
    SmemOperand<T, kSide, kPanelColumns> operands[4];
    float acc[kSide][kSide + 1];
  };
};

// The first sequence whose queries end after this row, where sequences are packed.
__device__ int sequence_at(const Masks& masks, int query) {
  int low = 0;
  for (int high = masks.sequences() - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (masks.sequence(middle).band.queries.end > query) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Adds the gradients of one sequence's logits in the tile from this key.
template <typename T>
__device__ __forceinline__ void add_bias_tile(BiasTile& acc, const BackwardProblem& p,
                                              const RowTerms& terms, const TileCoord& tile,
                                              int first_key) {
  WorkTile work = WorkTile::of<Rows::queries>(p, tile, kSide, kSide);
  work.seen = work.seen & Range{first_key, first_key + kSide};
  work.start = first_key;
  if (work.seen.empty()) return;
  const StepIterator<Rows::queries, kSide> steps(p.masks.blocks, work);
  if (steps.done()) return;

  auto& [q, k, grad_out, v] = device::shared_storage<SharedStorage<T>>().operands;
  const auto& [head, row_block] = tile;
  const int top = device::warp_index() * kFragmentSize;
  const SequenceTerms sequence(p, terms, work);
  const QueryTerms own_terms[2] = {sequence(head, row_block.first + top + device::fragment_row(0)),
                                   sequence(head, row_block.first + top + device::fragment_row(1))};
  BiasTile scores{};
  BiasTile grads{};
#pragma unroll 1
  for (int column = 0; column < max(p.head_size, p.value_size); column += kPanelColumns) {
    const auto panel = [&](const View<4>& view, int of_head, int columns) {
      return HeadView<T>(view, work.batch, of_head, columns).from_column(column);
    };
    __syncthreads();
    q.load(panel(p.q, head, p.head_size), row_block.first, row_block.own);
    k.load(panel(p.k, work.kv_head, p.head_size), first_key, work.seen);
    grad_out.load(panel(p.grad_out, head, p.value_size), row_block.first, row_block.own);
    v.load(panel(p.v, work.kv_head, p.value_size), first_key, work.seen);
    await_loads();
    mma_abt(scores, q, top, k, kPanelColumns);
    mma_abt(grads, grad_out, top, v, kPanelColumns);
  }
  to_logits<Rows::queries>(scores[0], p.scoring, p.masks, work.band,
                           steps.coord(steps.step(), top));
#pragma unroll
  for (int i = 0; i < 8 * kSide / kFragmentSize; ++i) {
    const int half = i % 2;
    const int slot = i / 2 % 4;
    own_terms[half].differentiate(scores[0][i / 8](half, slot), grads[0][i / 8](half, slot), p);
  }
#pragma unroll
  for (int j = 0; j < kSide / kFragmentSize; ++j) acc[0][j] = acc[0][j] + grads[0][j];
}

// Reduces the tile along the axes that are broadcast, and writes what is left.
template <typename T>
__device__ void store_bias_tile(const BiasTile& bias_tile, const BackwardProblem& p,
                                const Axes& axes, const ScoreCoord& corner) {
  auto& acc = device::shared_storage<SharedStorage<T>>().acc;
  const int top = device::warp_index() * kFragmentSize;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8 * kSide / kFragmentSize; ++i) {
    const int half = i % 2;
    const int slot = i / 2 % 4;
    acc[top + device::fragment_row(half)][i / 8 * kFragmentSize + device::fragment_column(slot)] =
        bias_tile[0][i / 8](half, slot);
  }
  __syncthreads();
  const int rows = axes.queries.summed ? 1 : min(kSide, p.masks.queries - corner.first_row);
  const int columns = axes.keys.summed ? 1 : min(kSide, p.masks.keys - corner.first_column);
  const int column = static_cast<int>(threadIdx.x % kSide);
#pragma unroll 1
  for (auto row = static_cast<int>(threadIdx.x / kSide); row < rows && column < columns;
       row += kThreads / kSide) {
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < (axes.queries.summed ? kSide : 1); ++i) {
#pragma unroll 1
      for (int j = 0; j < (axes.keys.summed ? kSide : 1); ++j) sum += acc[row + i][column + j];
    }
    device::store_float(sum, p.grad_bias, corner.batch, corner.head, corner.first_row + row,
                        corner.first_column + column);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    attention_bias_gradient_kernel(const __grid_constant__ BackwardProblem p,
                                   const __grid_constant__ RowTerms terms,
                                   const __grid_constant__ Axes axes) {
  unsigned block = blockIdx.x;
  const Range keys = axes.keys.take(block);
  const Range queries = axes.queries.take(block);
  const Range heads = axes.heads.take(block);
  const Range batches = axes.batches.take(block);
  const Masks& masks = p.masks;

  BiasTile acc{};
  for (int top = queries.begin * kSide; top < queries.end * kSide; top += kSide) {
    const Range rows{top, top + kSide};
    const Range sequences =
        masks.is_packed() ? Range{sequence_at(masks, top), sequence_at(masks, rows.end - 1) + 1}
                          : batches;
    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const RowBlock row_block{sequence, top, rows & masks.sequence(sequence).band.queries};
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int bias_tile = keys.begin; bias_tile < keys.end; ++bias_tile)
          add_bias_tile<T>(acc, p, terms, {head, row_block}, bias_tile * kSide);
      }
    }
  }
  store_bias_tile<T>(acc, p, axes,
                     {batches.begin, heads.begin, queries.begin * kSide, keys.begin * kSide});
}

}  // namespace

void sum_bias_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context) {
  if (!problem.grad_bias) return;
  const Masks& masks = problem.masks;
  const auto& stride = problem.grad_bias.stride;
  const Axes axes{.batches = {masks.batches, stride[0] == 0},
                  .heads = {problem.heads, stride[1] == 0},
                  .queries = {ceil_div(masks.queries, kSide), stride[2] == 0},
                  .keys = {ceil_div(masks.keys, kSide), stride[3] == 0}};
  // Each has elements of its own, so memory limits their count.
  const unsigned blocks =
      1U * axes.batches.blocks() * axes.heads.blocks() * axes.queries.blocks() * axes.keys.blocks();
  if (blocks == 0) return;
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_bias_gradient_kernel<T>, {blocks, kThreads, sizeof(SharedStorage<T>)},
                   context, problem, terms, axes);
  });
}

}  // namespace merganser::attention::dense_backward::sm80
