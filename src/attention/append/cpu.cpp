#include "attention/common/cpu.h"

#include <cmath>
#include <cstdint>

#include "attention/append/problem.h"
#include "core/parallel.h"

namespace merganser::attention::append {

namespace {

void write_token(const Transfer& transfer, int batch, int token, int head, Slot slot, bool valid) {
  const float scale = valid ? transfer.scale : NAN;
  for (int i = 0; i < transfer.size; ++i) {
    const float x = cpu::load(transfer.tokens, batch, token, head, i) / scale;
    if (transfer.cache.dtype == DType::float8_e4m3fn) {
      *transfer.cache.at<std::uint8_t>(slot.page, slot.offset, head, i) = saturated_e4m3(x);
    } else {
      cpu::store(x, transfer.cache, slot.page, slot.offset, head, i);
    }
  }
}

}  // namespace

void run_on_cpu(const AppendProblem& problem, const Context& /*context*/) {
  if (problem.empty()) return;
  const bool in_order = boundaries_in_order(problem);
  // Threads take heads, so that of several tokens with one slot the last is left.
  const double cost = 1.0 * problem.all_tokens() * problem.heads * problem.keys.size;
  parallel_for(problem.heads, cost, [&](std::int64_t head) {
    for (int i = 0; i < problem.all_tokens(); ++i) {
      const int batch = i / problem.tokens;
      const int token = i % problem.tokens;
      const Slot slot = problem.run_of(i).slot(i);
      if (slot.page < 0) continue;
      write_token(problem.keys, batch, token, static_cast<int>(head), slot, in_order);
      write_token(problem.values, batch, token, static_cast<int>(head), slot, in_order);
    }
  });
}

}  // namespace merganser::attention::append
