#include "attention/dense/portable/operand.cuh"
#include "attention/dense/repair/terms.cuh"
#include "device/launch.cuh"

// The gradient of the bias, for every GPU tier. A block owns a square of it, and forms the scores
// of every square that the bias is broadcast to, one after another.
namespace merganser::attention::dense {
namespace portable {
namespace {

constexpr int kSide = kWarps * kTile;
using Square = Tile[1][kSide / kTile];  // a warp's rows of one

// How the blocks share an axis that has so many batches, heads or squares.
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
struct Storage {
  union {
    Operand<T, kSide, kPanelColumns> operands[4];
    float sums[kSide][kSide + 1];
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

// Adds the gradients of one sequence's logits in the square from this key.
template <typename T>
__device__ __forceinline__ void add_square(Square& sums, const BackwardProblem& p,
                                           const RowTerms& terms, const Assignment& assignment,
                                           int first_key) {
  Work work = Work::of<Rows::queries>(p, assignment, kSide, kSide);
  work.seen = work.seen & Range{first_key, first_key + kSide};
  work.start = first_key;
  if (work.seen.empty()) return;
  const Walk<Rows::queries, kSide> walk(p.masks.blocks, work);
  if (walk.done()) return;

  auto& [q, k, grad_out, v] = device::shared_storage<Storage<T>>().operands;
  const auto& [head, strip] = assignment;
  const int top = device::warp_index() * kTile;
  const repair::SequenceTerms sequence(p, terms, work);
  const repair::QueryTerms own_terms[2] = {sequence(head, strip.first + top + device::tile_row(0)),
                                           sequence(head, strip.first + top + device::tile_row(1))};
  Square scores{};
  Square grads{};
#pragma unroll 1
  for (int column = 0; column < max(p.head_size, p.value_size); column += kPanelColumns) {
    const auto panel = [&](const View<4>& view, int of_head, int columns) {
      return Head<T>(view, work.batch, of_head, columns).from_column(column);
    };
    __syncthreads();
    q.load(panel(p.q, head, p.head_size), strip.first, strip.own);
    k.load(panel(p.k, work.kv_head, p.head_size), first_key, work.seen);
    grad_out.load(panel(p.grad_out, head, p.value_size), strip.first, strip.own);
    v.load(panel(p.v, work.kv_head, p.value_size), first_key, work.seen);
    await_loads();
    add_dot_products(scores, q, top, k, kPanelColumns);
    add_dot_products(grads, grad_out, top, v, kPanelColumns);
  }
  to_logits<Rows::queries>(scores[0], p.scoring, p.masks, work.band, walk.patch(walk.step(), top));
#pragma unroll
  for (int i = 0; i < 8 * kSide / kTile; ++i) {
    const int half = i % 2;
    const int slot = i / 2 % 4;
    own_terms[half].differentiate(scores[0][i / 8](half, slot), grads[0][i / 8](half, slot), p);
  }
#pragma unroll
  for (int j = 0; j < kSide / kTile; ++j) sums[0][j] = sums[0][j] + grads[0][j];
}

// Sums the square along the axes that are broadcast, and writes what is left.
template <typename T>
__device__ void store_square(const Square& square, const BackwardProblem& p, const Axes& axes,
                             const Patch& corner) {
  auto& sums = device::shared_storage<Storage<T>>().sums;
  const int top = device::warp_index() * kTile;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8 * kSide / kTile; ++i) {
    const int half = i % 2;
    const int slot = i / 2 % 4;
    sums[top + device::tile_row(half)][i / 8 * kTile + device::tile_column(slot)] =
        square[0][i / 8](half, slot);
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
      for (int j = 0; j < (axes.keys.summed ? kSide : 1); ++j) sum += sums[row + i][column + j];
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

  Square sums{};
  for (int top = queries.begin * kSide; top < queries.end * kSide; top += kSide) {
    const Range rows{top, top + kSide};
    const Range sequences =
        masks.is_packed() ? Range{sequence_at(masks, top), sequence_at(masks, rows.end - 1) + 1}
                          : batches;
    for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const Strip strip{sequence, top, rows & masks.sequence(sequence).band.queries};
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int square = keys.begin; square < keys.end; ++square)
          add_square<T>(sums, p, terms, {head, strip}, square * kSide);
      }
    }
  }
  store_square<T>(sums, p, axes,
                  {batches.begin, heads.begin, queries.begin * kSide, keys.begin * kSide});
}

}  // namespace
}  // namespace portable

void sum_bias_gradient(const BackwardProblem& problem, const RowTerms& terms,
                       const Context& context) {
  using namespace portable;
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
    device::launch(attention_bias_gradient_kernel<T>, {blocks, kThreads, sizeof(Storage<T>)},
                   context, problem, terms, axes);
  });
}

}  // namespace merganser::attention::dense
