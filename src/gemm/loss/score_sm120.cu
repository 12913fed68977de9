#include "gemm/loss/epilogue.cuh"
#include "gemm/portable/geforce.cuh"

namespace merganser::matmul::loss {

template <>
void score<Tier::sm120>(const Product& logits, const Chunk& chunk, const Context& context) {
  if (logits.empty()) return;
  portable::geforce::launch(logits, ScoreEpilogue(logits, chunk, Tier::sm120), context);
  finish_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
