#include "gemm/loss/epilogue.cuh"
#include "gemm/mainloop/sm90/kernel.cuh"

namespace merganser::matmul::loss {

template <>
void score<Tier::sm90>(const Product& logits, const Chunk& chunk, const Context& context) {
  if (logits.empty()) return;
  sm90::launch<sm90::kFewTiles>(logits, LogitsEpilogue(logits, chunk, Tier::sm90), context);
  finish_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
