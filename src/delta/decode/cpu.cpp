// The recurrence as written, one token at a time. Each (row, head) is one task.
#include <limits>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "delta/common/cpu_token.h"
#include "delta/decode/problem.h"

namespace merganser::delta::decode {
namespace {

void run_head(const Ragged<DecodeProblem>& p, int row, int head) {
  std::vector<float> state(std::size_t{1} * p.key_size * p.value_size), out(p.value_size);
  const RaggedSlots slots = p.slot_uses();
  const auto [origin, length] = p.span(row);
  const std::int64_t source = slots.source(row);
  if (source != kNoSlot) load_state(state, p.state, source, head, p);
  CpuToken step(p);
  for (int token = 0; token < length; ++token) {
    if (source != kNoSlot) {
      step.load(p, origin, token, head);
      step.advance(state, out);
      const std::int64_t destination = slots.destination(row, token, source);
      if (destination != kNoSlot) store_state(state, p.state, destination, head, p);
    }
    for (int j = 0; j < p.value_size; ++j)
      cpu::store(p.scale * out[j], p.out, origin, token, head, j);
  }
}

}  // namespace

void fill_token(const DecodeProblem& problem, int token, bool is_nan) {
  const float value = is_nan ? std::numeric_limits<float>::quiet_NaN() : 0;
  for (int head = 0; head < problem.heads; ++head) {
    for (int j = 0; j < problem.value_size; ++j) cpu::store(value, problem.out, 0, token, head, j);
  }
}

void run_cpu(const Ragged<DecodeProblem>& problem, const Context& /*context*/) {
  const auto fill = [&](int token, bool is_nan) { fill_token(problem, token, is_nan); };
  if (problem.empty() || !begin_rows(problem, fill)) return;
  const std::int64_t tasks = std::int64_t{problem.batches} * problem.heads;
  const double cost = 1.0 * tasks * problem.tokens * problem.key_size * problem.value_size;
  const std::vector<bool> faulty = poison_faulty_rows(problem);
  parallel_for(tasks, cost, [&](std::int64_t task) {
    const auto row = static_cast<int>(task / problem.heads);
    if (!faulty[row]) run_head(problem, row, static_cast<int>(task % problem.heads));
  });
}

}  // namespace merganser::delta::decode
