#include "attention/dense/sm80/smem_operand.cuh"
#include "attention/dense_backward/sm80/softmax_backward.cuh"
#include "device/launch.cuh"

// Two kernels, so that nothing is atomic. In one a thread block owns queries and accumulates
// grad_q. In the other it owns keys, and accumulates grad_k and grad_v over their GQA group. They
// mirror each other: a side's *qk* operand is q or k, and its *vdo* operand is grad_out or v.
//
//   scores   = owned qk  . streamed qk
//   grad_p   = owned vdo . streamed vdo
//   grad_qk += grad_logits streamed qk
//   grad_v  += p streamed vdo, for keys only
namespace merganser::attention::dense_backward::sm80 {
namespace {

// A lane has registers for 128 accumulators and 64 scores and gradients, or the reverse.
template <int kSize, Rows kRows>
struct Config {
  static constexpr bool kOfKeys = kRows == Rows::keys;
  static constexpr int kFragmentsM = kSize <= (kOfKeys ? 64 : 128) ? 2 : 1;
  static constexpr int kBlockM = kWarps * kFragmentsM * kFragmentSize;
  static constexpr int kBlockN = kSize == (kOfKeys ? 128 : 64) ? 64 : 32;
  // The columns that a thread block accumulates. The widest keys take two, which both compute the
  // scores.
  static constexpr int kAccColumns = kOfKeys ? std::min(kSize, 128) : kSize;
  // With one, qk loads during the first product and vdo during the last. A second stage at 128
  // would leave an A100 room for only one block.
  static constexpr int kStages = kSize == 64 ? 2 : 1;
};

template <typename T, int kSize, Rows kRows>
struct SharedStorage {
  using C = Config<kSize, kRows>;

  SmemOperand<T, C::kBlockM, kSize> owned_qk, owned_vdo;
  SmemOperand<T, C::kBlockN, kSize> qk[C::kStages], vdo[C::kStages];
  ColumnTerms<C::kBlockN> terms[C::kStages];
  WorkTile work;
  std::int64_t terms_origin;
};

// The tensors of one side.
template <typename T, Rows kSide>
struct Side {
  static constexpr bool kOfKeys = kSide == Rows::keys;
  const BackwardProblem& p;
  const WorkTile& work;
  int query_head;

  [[nodiscard]] __device__ HeadView<T> head(const View<4>& view, int columns) const {
    return {view, work.batch, kOfKeys ? work.kv_head : query_head, columns};
  }
  [[nodiscard]] __device__ HeadView<T> qk() const { return head(kOfKeys ? p.k : p.q, p.head_size); }
  [[nodiscard]] __device__ HeadView<T> vdo() const {
    return head(kOfKeys ? p.v : p.grad_out, p.value_size);
  }
  [[nodiscard]] __device__ HeadView<T> grad_qk() const {
    return head(kOfKeys ? p.grad_k : p.grad_q, p.head_size);
  }
};

template <typename T, int kSize, Rows kRows>
__global__ void __launch_bounds__(kThreads, 2)
    attention_backward_sm80_kernel(const __grid_constant__ BackwardProblem p,
                                   const __grid_constant__ RowTerms terms,
                                   const __grid_constant__ TileScheduler scheduler) {
  using C = Config<kSize, kRows>;
  using Streamed = Side<T, other(kRows)>;
  constexpr int kFragmentsM = C::kFragmentsM;
  constexpr int kFragmentsN = C::kBlockN / kFragmentSize;
  auto& shared = device::shared_storage<SharedStorage<T, kSize, kRows>>();
  if (!shared.work.template assign<kRows>(p, scheduler, C::kBlockM, C::kBlockN)) return;
  const WorkTile& work = shared.work;
  const RowBlock& row_block = work.row_block;
  const int top = device::warp_index() * kFragmentsM * kFragmentSize;
  const int first_column =
      C::kAccColumns < kSize ? static_cast<int>(blockIdx.y) * C::kAccColumns : 0;
  const int first_panel = first_column / kPanelColumns;

  shared.owned_qk.load(Side<T, kRows>{p, work, work.heads.begin}.qk(), row_block.first,
                       row_block.own);
  shared.owned_vdo.load(Side<T, kRows>{p, work, work.heads.begin}.vdo(), row_block.first,
                        row_block.own);
  LaneTerms own_terms[kFragmentsM];
  if constexpr (C::kOfKeys) {
    if (threadIdx.x == 0) shared.terms_origin = terms_origin(terms, p.masks, work);
    __syncthreads();
  } else {
#pragma unroll
    for (int i = 0; i < kFragmentsM; ++i)
      own_terms[i] = LaneTerms::load(terms, p.masks, work, top + i * kFragmentSize);
  }

  StepIterator<kRows, C::kBlockN> steps(p.masks.blocks, work);
  const auto load_qk = [&](const Step& step, int stage) {
    shared.qk[stage].load(Streamed{p, work, step.head}.qk(), step.first, work.seen);
    if constexpr (C::kOfKeys)
      shared.terms[stage].load(terms,
                               shared.terms_origin + terms.offset(step.head, 0) + step.first);
  };
  const auto load_next = [&](int stage) {
    if (steps.done()) return;
    const Step next = steps.step();
    shared.vdo[stage].load(Streamed{p, work, next.head}.vdo(), next.first, work.seen);
    if constexpr (C::kStages == 2) load_qk(next, stage);
  };
  load_next(0);

  AccFragment grad_qk[kFragmentsM][C::kAccColumns / kFragmentSize]{};
  AccFragment grad_v[kFragmentsM][C::kAccColumns / kFragmentSize]{};
#pragma unroll 1
  for (int stage = 0; !steps.done(); stage ^= C::kStages - 1) {
    const Step step = steps.step();
    steps.advance();
    await_loads();
    C::kStages == 2 ? load_next(stage ^ 1) : load_qk(step, 0);
    AccFragment grads[kFragmentsM][kFragmentsN]{};
    mma_abt(grads, shared.owned_vdo, top, shared.vdo[stage], p.value_size);
    if constexpr (C::kStages == 1) {
      await_loads();
      if constexpr (!C::kOfKeys) load_next(0);
    }
    AccFragment scores[kFragmentsM][kFragmentsN]{};
    mma_abt(scores, shared.owned_qk, top, shared.qk[stage], p.head_size);

    const auto terms_of = [&](int i) -> decltype(auto) {
      if constexpr (C::kOfKeys) {
        return (shared.terms[stage]);
      } else {
        return LaneTerms(i == 0 ? own_terms[0] : own_terms[kFragmentsM - 1]);
      }
    };
    if (steps.needs_logits(step)) [[unlikely]] {
      for_each_row(
          [&](int i, auto& score_row, auto& grad_row) {
            differentiate<kRows>(score_row, grad_row, terms_of(i), p, work.band,
                                 steps.coord(step, top + i * kFragmentSize));
          },
          scores, grads);
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i)
        differentiate_plain(scores[i], grads[i], terms_of(i), p.scoring.scale);
    }

    OperandFragment<T> grad_logits[kFragmentsM][kFragmentsN];
    pack(grad_logits, grads);
    if constexpr (C::kOfKeys) {
      OperandFragment<T> probs[kFragmentsM][kFragmentsN];
      pack(probs, scores);
      mma_ab(grad_v, probs, shared.vdo[stage], p.value_size, first_panel);
      if constexpr (C::kStages == 1) {
        __syncthreads();
        load_next(0);
      }
    }
    mma_ab(grad_qk, grad_logits, shared.qk[stage], p.head_size, first_panel);
  }

  await_loads();  // The row block is still on its way if it sees nothing.
  const Side<T, kRows> own{p, work, work.heads.begin};
#pragma unroll
  for (auto& row : grad_qk) scale_scores(row, p.scoring.scale);
  shared.owned_qk.store(grad_qk, top, own.grad_qk().from_column(first_column),
                        row_block.first + top, row_block.own);
  if constexpr (C::kOfKeys) {
    shared.owned_vdo.store(grad_v, top, own.head(p.grad_v, p.value_size).from_column(first_column),
                           row_block.first + top, row_block.own);
  }
}

template <typename T, int kSize, Rows kRows>
void launch(const BackwardProblem& problem, const RowTerms& terms, const Context& context) {
  using C = Config<kSize, kRows>;
  constexpr std::size_t kBytes = sizeof(SharedStorage<T, kSize, kRows>);
  static_assert(kBytes <= kMaxSharedBytes && kTermsHeight % C::kBlockN == 0);
  const TileScheduler scheduler(problem, kRows, C::kBlockM);
  if (scheduler.blocks() == 0) return;
  device::launch(attention_backward_sm80_kernel<T, kSize, kRows>,
                 {dim3(scheduler.blocks(), kSize / C::kAccColumns), kThreads, kBytes}, context,
                 problem, terms, scheduler);
}

}  // namespace

void run(const BackwardProblem& problem, const Context& context) {
  const RowTerms terms = RowTerms::in(context.workspace, problem, kTermsHeight);
  preprocess(problem, terms, {}, context);
  dispatch(problem,
           [&]<typename T, int kSize>(std::type_identity<T>, std::integral_constant<int, kSize>) {
             launch<T, kSize, Rows::keys>(problem, terms, context);
             launch<T, kSize, Rows::queries>(problem, terms, context);
           });
  finish_gradients(problem, terms, context);
}

}  // namespace merganser::attention::dense_backward::sm80
