#include "gemm/loss/epilogue.cuh"
#include "gemm/mainloop/sm80/kernel.cuh"

namespace merganser::matmul::loss {

template <>
void score<Tier::sm80>(const Product& logits, const Chunk& chunk, const Context& context) {
  if (logits.empty()) return;
  sm80::launch(logits, LogitsEpilogue(logits, chunk, Tier::sm80), context);
  finish_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
