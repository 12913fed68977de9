#include "attention/dense/sm80/scheduler.cuh"
#include "attention/dense/sm80/smem_operand.cuh"
#include "device/launch.cuh"

// FlashAttention-2's forward loop: a thread block owns a row block of queries. K and V have one
// buffer each, and one loads during the other's MMAs; a second thread block on the SM fills the
// waits.
namespace merganser::attention::dense::sm80 {
namespace {

// Two fragments along M for each warp halve the reads of shared memory, where registers allow it.
template <int kSize>
struct Config {
  static constexpr int kFragmentsM = kSize <= 128 ? 2 : 1;
  static constexpr int kBlockM = kWarps * kFragmentsM * kFragmentSize;
  static constexpr int kBlockN = 64;
};

template <typename T, int kSize>
struct SharedStorage {
  SmemOperand<T, Config<kSize>::kBlockM, kSize> q;
  SmemOperand<T, Config<kSize>::kBlockN, kSize> k, v;
  WorkTile work;
};

__device__ void store_lse(const View<3>& lse, const WorkTile& work, int top, RowValues values) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = work.row_block.first + top + device::fragment_row(half);
    if (device::fragment_column(0) == 0 && work.row_block.own.contains(query))
      *lse.at<float>(work.batch, work.heads.begin, query) = values.x[half];
  }
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads, 2)
    attention_sm80_kernel(const __grid_constant__ ForwardProblem p,
                          const __grid_constant__ TileScheduler scheduler, const LogitUnit unit) {
  constexpr int kFragmentsM = Config<kSize>::kFragmentsM;
  constexpr int kBlockN = Config<kSize>::kBlockN;
  auto& shared = device::shared_storage<SharedStorage<T, kSize>>();
  if (!shared.work.template assign<Rows::queries>(p, scheduler, Config<kSize>::kBlockM, kBlockN))
    return;
  const WorkTile& work = shared.work;
  const RowBlock& row_block = work.row_block;
  const int top = device::warp_index() * kFragmentsM * kFragmentSize;
  const auto load_keys = [&](const Step& step) {
    shared.k.load({p.k, work.batch, work.kv_head, p.head_size}, step.first, work.seen);
  };

  shared.q.load({p.q, work.batch, work.heads.begin, p.head_size}, row_block.first, row_block.own);
  StepIterator<Rows::queries, kBlockN> steps(p.masks.blocks, work);
  if (!steps.done()) load_keys(steps.step());

  OnlineSoftmax softmax[kFragmentsM];
  AccFragment out[kFragmentsM][kSize / kFragmentSize]{};
#pragma unroll 1
  while (!steps.done()) {
    const Step step = steps.step();
    steps.advance();
    await_loads();
    shared.v.load({p.v, work.batch, work.kv_head, p.value_size}, step.first, work.seen);
    AccFragment scores[kFragmentsM][kBlockN / kFragmentSize]{};
    mma_abt(scores, shared.q, top, shared.k, p.head_size);

    bool subtracts = steps.needs_logits(step);
    if (subtracts) [[unlikely]] {
      for_each_row(
          [&](int i, auto& row) {
            to_logits<Rows::queries>(row, p.scoring, p.masks, work.band,
                                     steps.coord(step, top + i * kFragmentSize));
          },
          scores);
    }
    await_loads();
    if (!steps.done()) load_keys(steps.step());
    // All shuffles and votes come before the first branch, so that their latencies overlap.
    RowValues factors[kFragmentsM];
    bool rescales[kFragmentsM];
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i) {
      factors[i] = softmax[i].raise_maxima(scores[i], unit);
      subtracts |= !softmax[i].can_fuse(unit);
    }
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i)
      rescales[i] =
          __any_sync(device::kAllLanes, factors[i].x[0] != 1 || factors[i].x[1] != 1) != 0;
    subtracts = __any_sync(device::kAllLanes, subtracts) != 0;
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i) {
      if (rescales[i]) scale_rows(out[i], factors[i]);  // Far into a row, the maxima seldom rise.
    }
    if (subtracts) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i) softmax[i].subtract_maxima(scores[i]);
    }
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i) softmax[i].exponentiate(scores[i], unit, subtracts);
    OperandFragment<T> probs[kFragmentsM][kBlockN / kFragmentSize];
    pack(probs, scores);
    mma_ab(out, probs, shared.v, p.value_size);
  }

  await_loads();  // The queries are still on their way if they see no key.
  const float sink = sink_of(p.scoring, work.band, work.heads.begin);
#pragma unroll
  for (int i = 0; i < kFragmentsM; ++i) {
    const OnlineSoftmax::Result result = softmax[i].finish(unit, sink);
    scale_rows(out[i], result.factors);
    if (p.lse) store_lse(p.lse, work, top + i * kFragmentSize, result.lse);
  }
  shared.q.store(out, top, {p.out, work.batch, work.heads.begin, p.value_size},
                 row_block.first + top, row_block.own);
}

}  // namespace

void run(const ForwardProblem& problem, const Context& context) {
  dispatch(problem,
           [&]<typename T, int kSize>(std::type_identity<T>, std::integral_constant<int, kSize>) {
             static_assert(sizeof(SharedStorage<T, kSize>) <= kMaxSharedBytes);
             const TileScheduler scheduler(problem, Rows::queries, Config<kSize>::kBlockM);
             if (scheduler.blocks() == 0) return;
             device::launch(attention_sm80_kernel<T, kSize>,
                            {scheduler.blocks(), kThreads, sizeof(SharedStorage<T, kSize>)},
                            context, problem, scheduler, problem.scoring.unit());
           });
  finish_output(problem, context);
}

}  // namespace merganser::attention::dense::sm80
