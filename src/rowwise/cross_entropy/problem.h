#pragma once

#include "core/variant.h"
#include "merganser/rowwise.h"
#include "rowwise/rows.h"

// With z the (softcapped) logits, t the target, w the class weights and s the smoothing, a row has
// the label weights y(c) = w(c) (s / N + (1 - s) [c = t]). Its loss is the sum of
// y(c) (log_sum_exp - z(c)), and its row_weight is the sum of y. The mean divides the losses by the
// sum of w(t), and the z-losses by the number of rows that count: those are the two `divisors`.
namespace merganser::rowwise {

struct CrossEntropyProblem {
  RowShape shape;
  Rows logits, target, weight, log_sum_exp, row_weight;
  View<1> divisors;
  Rows loss;         // in the backward pass, its gradient; a scalar has strides of zero
  Rows grad_logits;  // in the backward pass only

  std::int64_t ignore_index;
  Reduction reduction;
  float smoothing;
  float softcap;  // 0 for none
  float z_loss;
};

// What a row's target says.
struct Label {
  bool counts;
  int index;  // -1 if it is out of range

  MERGANSER_HOST_DEVICE Label(const CrossEntropyProblem& p, RowIndex at) {
    const std::int64_t target = load_index(p.target, at.outer, at.head);
    counts = target != p.ignore_index;
    index = target >= 0 && target < p.shape.columns ? static_cast<int>(target) : -1;
  }
};

void cross_entropy_cpu(const CrossEntropyProblem& problem, const Context& context);
void cross_entropy_backward_cpu(const CrossEntropyProblem& problem, const Context& context);

template <Tier kTier>
void cross_entropy_gpu(const CrossEntropyProblem& problem, const Context& context);
// The gradient needs no reduction, so one kernel serves every card.
void cross_entropy_backward_gpu(const CrossEntropyProblem& problem, const Context& context);

}  // namespace merganser::rowwise
