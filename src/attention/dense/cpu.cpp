#include "attention/dense/cpu.h"

#include <cmath>

namespace merganser::attention::dense::cpu_tier {

void run(const ForwardProblem& p, const Context& /*context*/) {
  if (p.masks.has_bad_boundary()) return p.spoil({});
  const Operands operands(p);
  for_each_row(p, Rows::queries, p.heads, [&](const Sequence& sequence, int head, int query) {
    const RowSoftmax softmax(operands, sequence, head, query);
    RowAccumulator out(p.value_size);
    for (const auto& [prob, value] : softmax.seen()) out.add(static_cast<float>(prob), value);
    const double total = softmax.total();
    out.store(total == 0 ? 0 : static_cast<float>(1 / total), p.out, sequence.batch, query, head);
    const auto lse = static_cast<float>(softmax.maximum() + std::log(total));
    if (p.lse) cpu::store(lse, p.lse, sequence.batch, head, query);
  });
}

}  // namespace merganser::attention::dense::cpu_tier
