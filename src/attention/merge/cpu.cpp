#include "attention/common/cpu.h"

#include <cstdint>
#include <vector>

#include "attention/merge/problem.h"
#include "core/parallel.h"

namespace merganser::attention::merge {

void run_on_cpu(const MergeProblem& problem, const Context& /*context*/) {
  const double cost = static_cast<double>(problem.rows()) * problem.size;
  parallel_for(problem.rows(), cost, [&](std::int64_t row) {
    const std::int64_t batch = row / problem.heads / problem.tokens;
    const std::int64_t token = row / problem.heads % problem.tokens;
    const std::int64_t head = row % problem.heads;
    WeightedMean mean(problem.size);
    std::vector<float> values(problem.size);
    for (const Attended& part : {problem.a, problem.b}) {
      load_row(values, part.out, batch, token, head);
      mean.add(cpu::load(part.lse, batch, token, head), values);
    }
    mean.store(1, problem.merged.out, problem.merged.lse, batch, token, head);
  });
}

}  // namespace merganser::attention::merge
