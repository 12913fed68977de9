#include <cmath>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "rotary/problem.h"

namespace merganser::rotary {

void turn_on_cpu(const Rotation& rotation, std::int64_t batch, std::int64_t token,
                 std::span<float> head) {
  const std::int64_t row = rotation.table_row(batch, token);
  for (std::int64_t pair = 0; pair < rotation.pairs; ++pair) {
    const float cos = row < 0 ? NAN : cpu::load(rotation.cos, batch, row, pair);
    const float sin =
        row < 0 ? NAN : cpu::load(rotation.sin, batch, row, pair) * rotation.direction;
    const auto [i, j] = rotation.turning(pair);
    const float first = head[i];
    const float second = head[j];
    head[i] = first * cos - second * sin;
    head[j] = second * cos + first * sin;
  }
}

void rotate_cpu(const Problem& problem, const Context& /*context*/) {
  const std::int64_t size = problem.rotation.size;
  parallel_for(problem.rows(), static_cast<double>(problem.rows() * size), [&](std::int64_t index) {
    const auto [batch, token, head] = problem.row(index);
    std::vector<float> x(size);
    for (std::int64_t i = 0; i < size; ++i) x[i] = cpu::load(problem.x, batch, token, head, i);
    turn_on_cpu(problem.rotation, batch, token, x);
    for (std::int64_t i = 0; i < size; ++i) cpu::store(x[i], problem.out, batch, token, head, i);
  });
}

}  // namespace merganser::rotary
