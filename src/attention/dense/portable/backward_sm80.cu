#include "attention/dense/portable/gradients.cuh"
#include "attention/dense/portable/operand.cuh"
#include "attention/dense/portable/plan.h"
#include "device/launch.cuh"

// Two kernels, so that nothing is atomic. In one a block owns queries and sums their gradient. In
// the other it owns keys, and sums the gradients of keys and values over all heads that share them.
// They mirror each other: each token has a *factor* of the scores, which is q or k, and a
// *payload*, which is grad_out or v.
//
//   scores       = own factors  . their factors
//   grad_p       = own payloads . their payloads
//   grad factors += grad_logits their factors
//   grad_v       += p their payloads, for keys only
namespace merganser::attention::dense::portable {
namespace {

// A lane has room for 128 sums and 64 scores and gradients, or the reverse.
template <int kSize, Rows kRows>
struct Shape {
  static constexpr bool kOfKeys = kRows == Rows::keys;
  static constexpr int kDown = kSize <= (kOfKeys ? 64 : 128) ? 2 : 1;
  static constexpr int kHeight = kWarps * kDown * kTile;
  static constexpr int kWidth = kSize == (kOfKeys ? 128 : 64) ? 64 : 32;
  // The columns that a block sums. The widest keys take two blocks, which both form the scores.
  static constexpr int kSummed = kOfKeys ? std::min(kSize, 128) : kSize;
  // With one, their factors load during the first product and their payloads during the last.
  // A second stage at 128 would leave an A100 room for only one block.
  static constexpr int kStages = kSize == 64 ? 2 : 1;
};

template <typename T, int kSize, Rows kRows>
struct Storage {
  using S = Shape<kSize, kRows>;

  Operand<T, S::kHeight, kSize> own_factors, own_payloads;
  Operand<T, S::kWidth, kSize> factors[S::kStages], payloads[S::kStages];
  ColumnTerms<S::kWidth> terms[S::kStages];
  Work work;
  std::int64_t terms_origin;
};

// The tensors of one side.
template <typename T, Rows kSide>
struct Side {
  static constexpr bool kOfKeys = kSide == Rows::keys;
  const BackwardProblem& p;
  const Work& work;
  int query_head;

  [[nodiscard]] __device__ Head<T> head(const View<4>& view, int columns) const {
    return {view, work.batch, kOfKeys ? work.kv_head : query_head, columns};
  }
  [[nodiscard]] __device__ Head<T> factors() const {
    return head(kOfKeys ? p.k : p.q, p.head_size);
  }
  [[nodiscard]] __device__ Head<T> payloads() const {
    return head(kOfKeys ? p.v : p.grad_out, p.value_size);
  }
  [[nodiscard]] __device__ Head<T> grad_factors() const {
    return head(kOfKeys ? p.grad_k : p.grad_q, p.head_size);
  }
};

template <typename T, int kSize, Rows kRows>
__global__ void __launch_bounds__(kThreads, 2)
    attention_portable_backward_kernel(const __grid_constant__ BackwardProblem p,
                                       const __grid_constant__ RowTerms terms,
                                       const __grid_constant__ Order order) {
  using S = Shape<kSize, kRows>;
  using Theirs = Side<T, other(kRows)>;
  constexpr int kDown = S::kDown;
  constexpr int kAcross = S::kWidth / kTile;
  auto& shared = device::shared_storage<Storage<T, kSize, kRows>>();
  if (!shared.work.template assign<kRows>(p, order, S::kHeight, S::kWidth)) return;
  const Work& work = shared.work;
  const Strip& strip = work.strip;
  const int top = device::warp_index() * kDown * kTile;
  const int first_column = S::kSummed < kSize ? static_cast<int>(blockIdx.y) * S::kSummed : 0;
  const int first_panel = first_column / kPanelColumns;

  shared.own_factors.load(Side<T, kRows>{p, work, work.heads.begin}.factors(), strip.first,
                          strip.own);
  shared.own_payloads.load(Side<T, kRows>{p, work, work.heads.begin}.payloads(), strip.first,
                           strip.own);
  LaneTerms own_terms[kDown];
  if constexpr (S::kOfKeys) {
    if (threadIdx.x == 0) shared.terms_origin = terms_origin(terms, p.masks, work);
    __syncthreads();
  } else {
#pragma unroll
    for (int i = 0; i < kDown; ++i)
      own_terms[i] = LaneTerms::load(terms, p.masks, work, top + i * kTile);
  }

  Walk<kRows, S::kWidth> walk(p.masks.blocks, work);
  const auto load_factors = [&](const Step& step, int stage) {
    shared.factors[stage].load(Theirs{p, work, step.head}.factors(), step.first, work.seen);
    if constexpr (S::kOfKeys)
      shared.terms[stage].load(terms,
                               shared.terms_origin + terms.offset(step.head, 0) + step.first);
  };
  const auto load_next = [&](int stage) {
    if (walk.done()) return;
    const Step next = walk.step();
    shared.payloads[stage].load(Theirs{p, work, next.head}.payloads(), next.first, work.seen);
    if constexpr (S::kStages == 2) load_factors(next, stage);
  };
  load_next(0);

  Tile grad_factors[kDown][S::kSummed / kTile]{};
  Tile grad_values[kDown][S::kSummed / kTile]{};
#pragma unroll 1
  for (int stage = 0; !walk.done(); stage ^= S::kStages - 1) {
    const Step step = walk.step();
    walk.advance();
    await_loads();
    S::kStages == 2 ? load_next(stage ^ 1) : load_factors(step, 0);
    Tile grads[kDown][kAcross]{};
    add_dot_products(grads, shared.own_payloads, top, shared.payloads[stage], p.value_size);
    if constexpr (S::kStages == 1) {
      await_loads();
      if constexpr (!S::kOfKeys) load_next(0);
    }
    Tile scores[kDown][kAcross]{};
    add_dot_products(scores, shared.own_factors, top, shared.factors[stage], p.head_size);

    const auto terms_of = [&](int i) -> decltype(auto) {
      if constexpr (S::kOfKeys) {
        return (shared.terms[stage]);
      } else {
        return LaneTerms(i == 0 ? own_terms[0] : own_terms[kDown - 1]);
      }
    };
    if (walk.needs_logits(step)) [[unlikely]] {
      for_each_row(
          [&](int i, auto& score_row, auto& grad_row) {
            differentiate<kRows>(score_row, grad_row, terms_of(i), p, work.band,
                                 walk.patch(step, top + i * kTile));
          },
          scores, grads);
    } else {
#pragma unroll
      for (int i = 0; i < kDown; ++i)
        differentiate_plain(scores[i], grads[i], terms_of(i), p.scoring.scale);
    }

    PackedTile<T> grad_logits[kDown][kAcross];
    pack(grad_logits, grads);
    if constexpr (S::kOfKeys) {
      PackedTile<T> weights[kDown][kAcross];
      pack(weights, scores);
      add_weighted_rows(grad_values, weights, shared.payloads[stage], p.value_size, first_panel);
      if constexpr (S::kStages == 1) {
        __syncthreads();
        load_next(0);
      }
    }
    add_weighted_rows(grad_factors, grad_logits, shared.factors[stage], p.head_size, first_panel);
  }

  await_loads();  // The strip is still on its way if it sees nothing.
  const Side<T, kRows> own{p, work, work.heads.begin};
#pragma unroll
  for (auto& row : grad_factors) scale_scores(row, p.scoring.scale);
  shared.own_factors.store(grad_factors, top, own.grad_factors().from_column(first_column),
                           strip.first + top, strip.own);
  if constexpr (S::kOfKeys) {
    shared.own_payloads.store(grad_values, top,
                              own.head(p.grad_v, p.value_size).from_column(first_column),
                              strip.first + top, strip.own);
  }
}

template <typename T, int kSize, Rows kRows>
void launch(const BackwardProblem& problem, const RowTerms& terms, const Context& context) {
  using S = Shape<kSize, kRows>;
  constexpr std::size_t kBytes = sizeof(Storage<T, kSize, kRows>);
  static_assert(kBytes <= kMaxSharedBytes && kTermsHeight % S::kWidth == 0);
  const Order order(problem, kRows, S::kHeight);
  if (order.blocks() == 0) return;
  device::launch(attention_portable_backward_kernel<T, kSize, kRows>,
                 {dim3(order.blocks(), kSize / S::kSummed), kThreads, kBytes}, context, problem,
                 terms, order);
}

}  // namespace

void run(const BackwardProblem& problem, const Context& context) {
  const RowTerms terms = RowTerms::in(context.workspace, problem, kTermsHeight);
  prepare_rows(problem, terms, {}, context);
  dispatch(problem,
           [&]<typename T, int kSize>(std::type_identity<T>, std::integral_constant<int, kSize>) {
             launch<T, kSize, Rows::keys>(problem, terms, context);
             launch<T, kSize, Rows::queries>(problem, terms, context);
           });
  finish_gradients(problem, terms, context);
}

}  // namespace merganser::attention::dense::portable
