#include <initializer_list>
#include <string_view>
#include <utility>

#include "attention/dense/problem.h"

namespace merganser::attention::dense {
namespace {

using Named = std::pair<std::string_view, const View<4>&>;

Refusal refusal_of(const Inputs& inputs, std::initializer_list<Named> others) {
  if (size_of(inputs.q.dtype) != 2)
    return concat("needs bfloat16 or float16, got ", inputs.q.dtype);
  for (const int size : {inputs.head_size, inputs.value_size}) {
    if (size % kVectorWidth != 0 || size > kMaxHeadSize) {
      return concat("needs head sizes that are multiples of ", kVectorWidth, " up to ",
                    kMaxHeadSize, ", got ", size);
    }
  }
  const std::initializer_list<Named> own{{"q", inputs.q}, {"k", inputs.k}, {"v", inputs.v}};
  for (const auto& operands : {own, others}) {
    for (const auto& [name, view] : operands) {
      if (view && !view.rows_aligned(16))
        return concat("needs rows of ", name, " that are contiguous and aligned to 16 bytes");
    }
  }
  return {};
}

}  // namespace

Refusal tensor_core_refusal(const ForwardProblem& problem) {
  return refusal_of(problem, {{"out", problem.out}});
}

Refusal tensor_core_refusal(const BackwardProblem& problem) {
  return refusal_of(problem, {{"out", problem.out},
                              {"grad_out", problem.grad_out},
                              {"grad_q", problem.grad_q},
                              {"grad_k", problem.grad_k},
                              {"grad_v", problem.grad_v}});
}

}  // namespace merganser::attention::dense
