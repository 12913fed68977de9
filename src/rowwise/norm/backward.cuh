#pragma once

#include <numeric>

#include "rowwise/norm/moments.cuh"
#include "rowwise/team.cuh"

// Teams stay resident and take every n-th row. A thread keeps its columns, so it can sum their
// weights' gradients in registers. The row's statistics are found again rather than saved: they
// cost no extra read, and no extra exchange.
namespace merganser::rowwise {

// Each team's sums, as [team, 1, column] in float32.
struct PartialSums {
  Rows weight, bias;
  int teams;
};

template <typename Held, int kVectors, bool kCentred>
class NormBackwardThread {
 public:
  using Statistic = Moments<kCentred, true>;
  using Floats = Fragment<float, kVectors>;

  struct Inputs {
    Fragment<Held, kVectors> x, grad;

    __device__ void load(const NormBackwardProblem& p, RowIndex at, auto share) {
      x.load(p.x, at, share);
      grad.load(p.grad_out, at, share);
    }
  };

  __device__ explicit NormBackwardThread(const NormBackwardProblem& p) : p_(p) {}

  __device__ void load_weights_for(RowIndex at, auto share) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) scales_[i] = load_scales(p_, at, share.from(i));
  }

  __device__ Statistic gather(const Inputs& in, RowIndex at, auto share) const {
    Floats scaled;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Vector<float> grad = gated(in.grad[i], at, share.from(i));
      scaled[i] = Vector<float>::from([&](int j) { return grad[j] * scales_[i][j]; });
    }
    return Statistic::of(in.x, scaled, share);
  }

  __device__ void emit(const Inputs& in, RowIndex at, auto share, const Statistic& moments) {
    const float factor = inverse_deviation(moments, p_);
    const float along_x =
        moments.products[1] * factor * fast_reciprocal(static_cast<float>(p_.shape.columns));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const auto own = share.from(i);
      if (own.empty(0)) continue;
      const auto x =
          Vector<float>::from([&](int j) { return (in.x[i][j] - moments.mean(0)) * factor; });
      if (p_.gate) emit_gate(x, in.grad[i], scales_[i], at, own);
      const Vector<float> grad = gated(in.grad[i], at, own);
      weight_sums_[i] =
          Vector<float>::from([&](int j) { return weight_sums_[i][j] + grad[j] * x[j]; });
      bias_sums_[i] = Vector<float>::from([&](int j) { return bias_sums_[i][j] + grad[j]; });

      auto grad_x = Vector<float>::from([&](int j) {
        return factor * (grad[j] * scales_[i][j] - moments.mean(1) - x[j] * along_x);
      });
      if (p_.grad_residual_out) {
        const Vector<Held> through = load_vector<Held>(p_.grad_residual_out, at, own);
        grad_x = Vector<float>::from([&](int j) { return grad_x[j] + through[j]; });
      }
      store_vector(grad_x.template as<Held>(), p_.grad_x, at, own);
      if (p_.grad_residual) store_vector(grad_x.template as<Held>(), p_.grad_residual, at, own);
    }
  }

  // Moves the sums to the team's slots, which hold earlier sums unless this is the `first` time.
  __device__ void flush(const PartialSums& partials, int team, auto share, bool first) {
    const auto flush_one = [&](Floats& sums, const Rows& slots) {
      if (!slots) return;
      float* row = slots.at<float>(team);
      sums.for_each([&](int i, int j) {
        float& slot = row[share.column(i) + j];
        if (share.has(i, j)) slot = sums[i][j] + (first ? 0 : slot);
      });
      sums = {};
    };
    flush_one(weight_sums_, partials.weight);
    flush_one(bias_sums_, partials.bias);
  }

 private:
  // The gradient before the gate.
  __device__ Vector<float> gated(const Vector<Held>& grad, RowIndex at, auto own) const {
    if (!p_.gate) return grad.template as<float>();
    const Vector<Held> gate = load_vector<Held, Reuse::often>(p_.gate, at, own);
    return Vector<float>::from(
        [&](int j) { return grad[j] * Activated(gate[j], p_.activation).value; });
  }

  __device__ void emit_gate(const Vector<float>& x, const Vector<Held>& grad,
                            const Vector<float>& scales, RowIndex at, auto own) const {
    const Vector<Held> gate = load_vector<Held, Reuse::often>(p_.gate, at, own);
    const Vector<float> bias = p_.bias ? load_weights(p_.bias, at, own) : Vector<float>{};
    store_vector(Vector<Held>::from([&](int j) {
                   return grad[j] * (x[j] * scales[j] + bias[j]) *
                          Activated(gate[j], p_.activation).slope;
                 }),
                 p_.grad_gate, at, own);
  }

  const NormBackwardProblem& p_;
  Floats scales_;
  Floats weight_sums_{};
  Floats bias_sums_{};
};

// kResident says that a row fits its team's registers, and so takes a single pass.
template <typename Held, int kVectors, bool kRegular, Tier kTier, bool kCentred, bool kResident>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardProblem p,
                         const __grid_constant__ Teams teams,
                         const __grid_constant__ PartialSums partials) {
  using Thread = NormBackwardThread<Held, kVectors, kCentred>;
  Team<typename Thread::Statistic, kTier> team(teams);
  Thread thread(p);
  // The last block may have teams to spare. They have no rows, but join its barriers.
  const unsigned first = team.index() < partials.teams ? team.index() : p.shape.rows;
  const RowIndex first_at = p.shape.index(first);
  const int turns = ceil_div<unsigned>(p.shape.rows, partials.teams);
  const auto row_at = [&](int turn) {
    return min(first + static_cast<unsigned>(turn) * partials.teams, p.shape.rows);
  };
  typename Thread::Inputs inputs;

  if constexpr (kResident) {
    const auto kept = team.template share<kVectors, kRegular>(p.grad_x, first_at,
                                                              team.columns_of(first, p.shape), 0);
    const auto share_at = [&](int turn) {
      return Share<kRegular>{kept.first, kept.step, team.columns_of(row_at(turn), p.shape)};
    };
    thread.load_weights_for(first_at, kept);
    typename Thread::Inputs next;
    RowIndex next_at = first_at;
    next.load(p, next_at, kept);
    for (int turn = 0; turn < turns; ++turn) {
      // The next row travels while this one is reduced.
      inputs = next;
      const RowIndex at = next_at;
      next_at = p.shape.index(row_at(turn + 1));
      next.load(p, next_at, share_at(turn + 1));
      // LayerNorm is short of instruction slots here, not of bandwidth.
      if constexpr (!kCentred || !kRegular)
        team.template prefetch<kVectors>(row_at(turn + 1), p.shape, kept, p.x, p.grad_out);
      const auto moments = team.sum(thread.gather(inputs, at, share_at(turn)));
      inputs.x.pin();
      inputs.grad.pin();
      thread.emit(inputs, at, share_at(turn), moments);
    }
    thread.flush(partials, static_cast<int>(first), kept, true);
  } else {
    for (int turn = 0; turn < turns; ++turn) {
      const RowIndex at = p.shape.index(row_at(turn));
      // Aligned by the team's first row, so that a slot always belongs to the same thread.
      reduce_row<kVectors, kRegular>(
          team, teams.passes, p.grad_x, first_at, team.columns_of(row_at(turn), p.shape),
          [&](auto share) {
            inputs.load(p, at, share);
            thread.load_weights_for(at, share);
            return thread.gather(inputs, at, share);
          },
          [&](auto share, const typename Thread::Statistic& moments) {
            thread.emit(inputs, at, share, moments);
            thread.flush(partials, static_cast<int>(first), share, turn == 0);
          });
    }
  }
}

// Adds up the teams' sums for a gradient of `rows` rows.
void launch_weight_sum(const Rows& partials, int teams, const Rows& gradient, int rows, int columns,
                       const Context& context);

template <Tier kTier>
void norm_backward_gpu(const NormBackwardProblem& p, const Context& context) {
  PartialSums partials{};
  auto* workspace = static_cast<float*>(context.workspace);
  const auto carve = [&](Rows& slots, int rows) {
    if (rows == 0) return;
    slots.data = workspace;
    slots.stride[0] = partial_stride(p.shape);
    workspace += max_backward_teams(p) * slots.stride[0];
  };
  carve(partials.weight, p.weight_rows);
  carve(partials.bias, p.bias_rows);

  if (!p.shape.empty()) {
    TeamLimits limits = team_limits<kTier>(context);
    limits.vectors = 2;
    limits.resident = true;
    // Short rows have teams enough to keep memory busy.
    limits.columns_ahead = p.shape.columns > 2048 ? 1 << 20 : 0;
    const Teams teams = choose_teams(p.shape,
                                     {&p.grad_x, &p.x, &p.gate, &p.grad_out, &p.grad_residual_out,
                                      &p.grad_residual, &p.grad_gate},
                                     {&p.weight, &p.bias}, limits);
    if constexpr (kTier == Tier::sm90) {
      if (teams.blocks == 1) return norm_backward_gpu<Tier::sm80>(p, context);
    }
    const auto run = [&](auto kernel) {
      const int resident =
          resident_clusters(kernel, launch_shape(teams, 1), context) * teams.teams_per_block;
      // Rows a multiple of 8 apart are aligned alike, if they are contiguous.
      const int period = p.weight_period();
      const int step = p.grad_x.rows_aligned(16) ? period : std::lcm(period, kVectorWidth);
      partials.teams = std::min(std::max(resident / step, 1) * step, max_backward_teams(p));
      launch(kernel, launch_shape(teams, partials.teams), context, p, teams, partials);
    };
    dispatch_kernel<2, kTier>(teams, [&]<typename Held, int kVectors, bool kRegular> {
      if (teams.passes > 1) {
        // One kernel serves all rows this long.
        run(p.centred ? norm_backward_kernel<float, 2, false, kTier, true, false>
                      : norm_backward_kernel<float, 2, false, kTier, false, false>);
      } else {
        run(p.centred ? norm_backward_kernel<Held, kVectors, kRegular, kTier, true, true>
                      : norm_backward_kernel<Held, kVectors, kRegular, kTier, false, true>);
      }
    });
  }
  launch_weight_sum(partials.weight, partials.teams, p.grad_weight, p.weight_rows, p.shape.columns,
                    context);
  launch_weight_sum(partials.bias, partials.teams, p.grad_bias, p.bias_rows, p.shape.columns,
                    context);
}

extern template void norm_backward_gpu<Tier::sm80>(const NormBackwardProblem&, const Context&);

}  // namespace merganser::rowwise
