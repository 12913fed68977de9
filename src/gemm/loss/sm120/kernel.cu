#include "gemm/loss/epilogue.cuh"
#include "gemm/mainloop/sm120/kernel.cuh"

namespace merganser::matmul::loss {

template <>
void score<Tier::sm120>(const Product& logits, const Chunk& chunk, const Context& context) {
  if (logits.empty()) return;
  sm120::launch(logits, LogitsEpilogue(logits, chunk, Tier::sm120), context);
  finish_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
