// Divides a prefill at its checkpoints. See halves.h.
#include "core/gpu.h"
#include "delta/kda/halves.h"
#include "delta/kda/unused_rows.cuh"
#include "device/launch.cuh"

namespace merganser::delta::kda {
namespace {

constexpr int kThreads = 256;

// A block takes one sequence. Those past the last fill the unused tokens.
__global__ void __launch_bounds__(kThreads)
    kda_halving_kernel(const __grid_constant__ PrefillProblem problem, Stretch* stretches) {
  const int sequence = static_cast<int>(blockIdx.x);
  if (sequence >= problem.sequences) {
    const int blocks = static_cast<int>(gridDim.x) - problem.sequences;
    return UnusedRows(problem, sequence - problem.sequences, blocks)
        .fill(problem.out, problem.heads, problem.value_size);
  }

  const PrefillSlots slots = problem.slot_uses();
  const bool faulty = __syncthreads_or(slots.is_faulty(sequence, threadIdx.x, kThreads)) != 0;
  if (faulty) problem.poison(sequence, {0, problem.heads}, whole_block());
  if (threadIdx.x != 0) return;

  const auto [begin, end] = slots.tokens(sequence);
  const Stretch idle{.begin = 0, .end = 0, .source = kNoSlot, .target = kNoSlot};
  Stretch first{begin, end, slots.source(sequence), slots.last(sequence)};
  Stretch second = idle;
  if (faulty) {
    first = idle;
  } else if (const std::int64_t checkpoint = slots.checkpoint(sequence); checkpoint != kNoSlot) {
    second = {begin + slots.offset(sequence), end, checkpoint, first.target};
    first.end = second.begin;
    first.target = checkpoint;
  }
  stretches[sequence] = first;
  stretches[problem.sequences + sequence] = second;
}

}  // namespace

void launch_halving(const PrefillProblem& problem, Stretch* stretches, const Context& context) {
  const int filling_blocks = problem.packed ? 2 * device_info(context.device).multiprocessors : 0;
  if (problem.sequences + filling_blocks == 0) return;
  device::launch(kda_halving_kernel,
                 {.blocks = dim3(problem.sequences + filling_blocks), .threads = kThreads}, context,
                 problem, stretches);
}

}  // namespace merganser::delta::kda
