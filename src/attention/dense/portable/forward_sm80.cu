#include "attention/dense/portable/operand.cuh"
#include "attention/dense/portable/walk.cuh"
#include "device/launch.cuh"

// A block owns a strip of queries. Keys and values have one buffer each, and one loads while the
// other is multiplied; a second block on the multiprocessor fills the waits.
namespace merganser::attention::dense::portable {
namespace {

// Two rows of tiles to a warp halve the reads of shared memory, where registers allow them.
template <int kSize>
struct Shape {
  static constexpr int kDown = kSize <= 128 ? 2 : 1;
  static constexpr int kHeight = kWarps * kDown * kTile;
  static constexpr int kWidth = 64;
};

template <typename T, int kSize>
struct Storage {
  Operand<T, Shape<kSize>::kHeight, kSize> q;
  Operand<T, Shape<kSize>::kWidth, kSize> k, v;
  Work work;
};

__device__ void store_lse(const View<3>& lse, const Work& work, int top, RowValues values) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = work.strip.first + top + device::tile_row(half);
    if (device::tile_column(0) == 0 && work.strip.own.contains(query))
      *lse.at<float>(work.batch, work.heads.begin, query) = values.x[half];
  }
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads, 2)
    attention_portable_forward_kernel(const __grid_constant__ ForwardProblem p,
                                      const __grid_constant__ Order order, const Unit unit) {
  constexpr int kDown = Shape<kSize>::kDown;
  constexpr int kWidth = Shape<kSize>::kWidth;
  auto& shared = device::shared_storage<Storage<T, kSize>>();
  if (!shared.work.template assign<Rows::queries>(p, order, Shape<kSize>::kHeight, kWidth)) return;
  const Work& work = shared.work;
  const Strip& strip = work.strip;
  const int top = device::warp_index() * kDown * kTile;
  const auto load_keys = [&](const Step& step) {
    shared.k.load({p.k, work.batch, work.kv_head, p.head_size}, step.first, work.seen);
  };

  shared.q.load({p.q, work.batch, work.heads.begin, p.head_size}, strip.first, strip.own);
  Walk<Rows::queries, kWidth> walk(p.masks.blocks, work);
  if (!walk.done()) load_keys(walk.step());

  OnlineSoftmax softmax[kDown];
  Tile out[kDown][kSize / kTile]{};
#pragma unroll 1
  while (!walk.done()) {
    const Step step = walk.step();
    walk.advance();
    await_loads();
    shared.v.load({p.v, work.batch, work.kv_head, p.value_size}, step.first, work.seen);
    Tile scores[kDown][kWidth / kTile]{};
    add_dot_products(scores, shared.q, top, shared.k, p.head_size);

    bool subtracts = walk.needs_logits(step);
    if (subtracts) [[unlikely]] {
      for_each_row(
          [&](int i, auto& row) {
            to_logits<Rows::queries>(row, p.scoring, p.masks, work.band,
                                     walk.patch(step, top + i * kTile));
          },
          scores);
    }
    await_loads();
    if (!walk.done()) load_keys(walk.step());
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const RowValues factors = softmax[i].raise_maxima(scores[i], unit);
      subtracts |= !softmax[i].can_fuse(unit);
      // Far into a row, the maxima seldom rise.
      if (__any_sync(device::kAllLanes, factors.x[0] != 1 || factors.x[1] != 1))
        scale_rows(out[i], factors);
    }
    subtracts = __any_sync(device::kAllLanes, subtracts) != 0;
    if (subtracts) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kDown; ++i) softmax[i].subtract_maxima(scores[i]);
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) softmax[i].exponentiate(scores[i], unit, subtracts);
    PackedTile<T> weights[kDown][kWidth / kTile];
    pack(weights, scores);
    add_weighted_rows(out, weights, shared.v, p.value_size);
  }

  await_loads();  // The queries are still on their way if they see no key.
  const float sink = sink_of(p.scoring, work.band, work.heads.begin);
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    const OnlineSoftmax::Result result = softmax[i].finish(unit, sink);
    scale_rows(out[i], result.factors);
    if (p.lse) store_lse(p.lse, work, top + i * kTile, result.lse);
  }
  shared.q.store(out, top, {p.out, work.batch, work.heads.begin, p.value_size}, strip.first + top,
                 strip.own);
}

}  // namespace

void run(const ForwardProblem& problem, const Context& context) {
  dispatch(problem,
           [&]<typename T, int kSize>(std::type_identity<T>, std::integral_constant<int, kSize>) {
             static_assert(sizeof(Storage<T, kSize>) <= kMaxSharedBytes);
             const Order order(problem, Rows::queries, Shape<kSize>::kHeight);
             if (order.blocks() == 0) return;
             device::launch(attention_portable_forward_kernel<T, kSize>,
                            {order.blocks(), kThreads, sizeof(Storage<T, kSize>)}, context, problem,
                            order, problem.scoring.unit());
           });
  finish_output(problem, context);
}

}  // namespace merganser::attention::dense::portable
