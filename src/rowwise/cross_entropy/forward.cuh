#pragma once

#include <cmath>

#include "rowwise/cross_entropy/problem.h"
#include "rowwise/exponentials.cuh"
#include "rowwise/team.cuh"

// The loss needs no row in registers: a team streams through it, in as many passes as it takes.
namespace merganser::rowwise {

__device__ inline float softcapped(float logit, float softcap) {
  return softcap == 0 ? logit : softcap * tanhf(logit / softcap);
}

// NaN for a target out of range.
__device__ inline float target_weight(const CrossEntropyProblem& p, Label label) {
  if (label.index < 0) return NAN;
  return p.weight ? load_float(p.weight, 0, 0, label.index) : 1.0F;
}

__device__ Vector<float> class_weights(const CrossEntropyProblem& p, auto share) {
  return p.weight ? load_weights(p.weight, {}, share)
                  : Vector<float>::from([](int) { return 1.0F; });
}

__device__ inline float& of_row(const Rows& rows, RowIndex at) {
  return *rows.at<float>(at.outer, at.head);
}

struct LogitSums {
  Exponentials exponentials;
  // For label smoothing: the sums of w and of w z.
  float weights = 0;
  float weighted = 0;

  __device__ LogitSums operator+(const LogitSums& other) const {
    return {exponentials + other.exponentials, weights + other.weights, weighted + other.weighted};
  }
};

// `losses` takes each row's loss: with its z-loss if that is the result, else without.
template <typename Held, int kVectors, bool kRegular, Tier kTier>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    cross_entropy_kernel(const __grid_constant__ CrossEntropyProblem p,
                         const __grid_constant__ Teams teams, const Rows losses) {
  Team<LogitSums, kTier> team(teams);
  const bool has_row = team.index() < p.shape.rows;
  const RowIndex at = p.shape.index(has_row ? team.index() : 0);
  const Label label(p, at);
  const int columns = has_row && label.counts ? p.shape.columns : 0;

  LogitSums sums;
#pragma unroll 1
  for (int pass = 0; pass < teams.passes; ++pass) {
    const auto share = team.template share<kVectors, kRegular>(p.logits, at, columns, pass);
    Fragment<Held, kVectors> logits;
    logits.load(p.logits, at, share, -INFINITY);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      Vector<float> z = logits[i].template as<float>();
      if (p.softcap != 0) {
        z = Vector<float>::from(
            [&](int j) { return share.has(i, j) ? softcapped(z[j], p.softcap) : -INFINITY; });
      }
      if (p.smoothing != 0) {
        const Vector<float> weights = class_weights(p, share.from(i));
#pragma unroll
        for (int j = 0; j < kVectorWidth; ++j) {
          if (!share.has(i, j) || weights[j] == 0) continue;
          sums.weights += weights[j];
          sums.weighted += weights[j] * z[j];
        }
      }
      sums.exponentials.add(z);
    }
  }
  sums = team.sum(sums);
  if (!has_row || !team.leads()) return;

  float log_sum_exp = 0;
  float row_weight = 0;
  float loss = 0;
  if (label.counts) {
    const float largest = sums.exponentials.largest;
    const float log_sum = logf(sums.exponentials.sum);
    const float sharp = (1 - p.smoothing) * target_weight(p, label);
    const float smooth = p.smoothing / static_cast<float>(p.shape.columns);
    const float z =
        softcapped(load_float(p.logits, at.outer, at.head, max(label.index, 0)), p.softcap);
    log_sum_exp = largest + log_sum;
    row_weight = sharp + smooth * sums.weights;
    loss = (sharp == 0 ? 0 : sharp * (largest - z + log_sum)) +
           smooth * (sums.weights * log_sum_exp - sums.weighted);
  }
  of_row(p.log_sum_exp, at) = log_sum_exp;
  of_row(p.row_weight, at) = row_weight;
  of_row(losses, at) =
      loss + (p.reduction == Reduction::none ? p.z_loss * log_sum_exp * log_sum_exp : 0);
}

// Sums the rows' losses in a fixed order, if they are to be summed, and writes the divisors.
void launch_loss_sum(const CrossEntropyProblem& problem, const Rows& losses,
                     const Context& context);

template <Tier kTier>
void cross_entropy_gpu(const CrossEntropyProblem& p, const Context& context) {
  Rows losses = p.loss;
  if (p.reduction != Reduction::none) {
    losses.data = context.workspace;
    losses.stride[0] = p.shape.heads;
    losses.stride[1] = 1;
  }
  if (!p.shape.empty()) {
    const TeamLimits limits = team_limits<kTier>(context);
    const Teams teams = choose_teams(p.shape, {&p.logits}, {&p.weight}, limits);
    // Clusters pay only where rows are too few to fill the card.
    if constexpr (kTier == Tier::sm90) {
      if (teams.blocks == 1 || p.shape.rows >= 2 * limits.multiprocessors)
        return cross_entropy_gpu<Tier::sm80>(p, context);
    }
    dispatch_kernel<4, kTier>(teams, [&]<typename Held, int kVectors, bool kRegular> {
      launch(cross_entropy_kernel<Held, kVectors, kRegular, kTier>,
             launch_shape(teams, p.shape.rows), context, p, teams, losses);
    });
  }
  launch_loss_sum(p, losses, context);
}

extern template void cross_entropy_gpu<Tier::sm80>(const CrossEntropyProblem&, const Context&);

}  // namespace merganser::rowwise
