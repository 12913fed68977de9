#pragma once

#include <array>

#include "gemm/common/product.h"

// Every matrix operator has the same variants, one for each tier's main loop. Its Problem has:
//
//   template <Tier> Refusal refusal() const;   // the first of its products' refusals
//   template <Tier> void run(const Context&) const;
namespace merganser::matmul {

template <Tier kTier, typename Problem>
Refusal refusal_of(const Problem& problem) {
  return problem.template refusal<kTier>();
}

template <Tier kTier, typename Problem>
void run(const Problem& problem, const Context& context) {
  problem.template run<kTier>(context);
}

template <typename Problem>
constexpr auto product_variants() {
  using enum Tier;
  return std::to_array<Variant<Problem>>({
      {"sm90", sm90, "persistent TMA and wgmma, with clusters", refusal_of<sm90, Problem>,
       MERGANSER_IF_SM90((run<sm90, Problem>))},
      {"sm100", sm100, "tcgen05; compiled, never run", refusal_of<sm100, Problem>,
       MERGANSER_IF_SM100((run<sm100, Problem>))},
      {"sm120", sm120, "TMA and mma.sync within 99 KB", refusal_of<sm120, Problem>,
       MERGANSER_IF_SM120((run<sm120, Problem>))},
      {"sm80", sm80, "mma.sync, for any strides", refusal_of<sm80, Problem>,
       MERGANSER_IF_SM80((run<sm80, Problem>))},
      {"cpu", cpu, "blocked, vectorised and threaded", refusal_of<cpu, Problem>, run<cpu, Problem>},
  });
}

}  // namespace merganser::matmul
