#include "core/parallel.h"
#include "core/scalar.h"
#include "rotary/problem.h"

namespace merganser::rotary {

void rotate_cpu(const Problem& problem, const Context& /*context*/) {
  const auto cost = static_cast<double>(problem.rows() * problem.pairs);
  parallel_for(problem.rows(), cost, [&](std::int64_t index) {
    const auto [batch, token, head] = problem.row(index);
    for (std::int64_t i = 0; i < problem.pairs; ++i) {
      const float cos = cpu::load(problem.cos, token, i);
      const float sin = cpu::load(problem.sin, token, i) * problem.direction;
      const float first = cpu::load(problem.x, batch, token, head, i);
      const float second = cpu::load(problem.x, batch, token, head, i + problem.pairs);
      cpu::store(first * cos - second * sin, problem.out, batch, token, head, i);
      cpu::store(second * cos + first * sin, problem.out, batch, token, head, i + problem.pairs);
    }
  });
}

}  // namespace merganser::rotary
