#include "gemm/hopper/launch.cuh"
#include "gemm/loss/epilogue.cuh"

namespace merganser::matmul::loss {

template <>
void score<Tier::sm90>(const Product& logits, const Chunk& chunk, const Context& context) {
  if (logits.empty()) return;
  hopper::launch<hopper::kFewTiles>(logits, ScoreEpilogue(logits, chunk, Tier::sm90), context);
  finish_rows(logits, chunk, context);
}

}  // namespace merganser::matmul::loss
