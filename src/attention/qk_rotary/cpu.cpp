#include <cmath>
#include <span>
#include <vector>

#include "attention/qk_rotary/problem.h"
#include "core/parallel.h"
#include "core/scalar.h"

namespace merganser::attention::qk_rotary {
namespace {

void normalize(const Problem& problem, const Part& part, std::span<float> head) {
  double squares = 0;
  for (const double element : head) squares += element * element;
  const double factor = 1 / std::sqrt(squares / static_cast<double>(head.size()) + problem.eps);
  for (std::size_t i = 0; i < head.size(); ++i) {
    head[i] =
        static_cast<float>(head[i] * factor * (cpu::load(part.weight, i) + problem.weight_offset));
  }
}

// Through the tokens in order, so that of several with one slot the last is left.
void run_head(const Problem& problem, const Part& part, int head) {
  const auto size = static_cast<int>(part.rotation.size);
  std::vector<float> x(size);
  for (int index = 0; index < problem.tokens; ++index) {
    const auto batch = static_cast<int>(problem.by_tokens.quotient(index));
    const auto token = static_cast<int>(problem.by_tokens.remainder(index));
    const append::Slot place = part.cached ? problem.mapping.slot(problem.mapping.number_of(index))
                                           : append::Slot{batch, token};
    if (place.page < 0) continue;
    for (int i = 0; i < size; ++i) x[i] = cpu::load(part.from, batch, token, head, i);
    if (part.weight) normalize(problem, part, x);
    rotary::turn_on_cpu(part.rotation, batch, token, x);
    for (int i = 0; i < size; ++i) {
      append::store_on_cpu(cpu::rounded(x[i], part.from.dtype) / part.scale.value(), part.to, place,
                           head, i);
    }
  }
}

}  // namespace

void run_on_cpu(const Problem& problem, const Context& /*context*/) {
  for (const Part& part : problem.parts) {
    const double cost =
        10.0 * problem.tokens * part.heads * static_cast<double>(part.rotation.size);
    parallel_for(part.heads, cost,
                 [&](std::int64_t head) { run_head(problem, part, static_cast<int>(head)); });
  }
}

}  // namespace merganser::attention::qk_rotary
