#include "delta/kda/backward/problem.h"

namespace merganser::delta {
namespace {

// Of one walk.
std::size_t record_bytes(const KdaProblem& p) {
  return static_cast<std::size_t>(chunk_slots(p)) * p.heads * value_tiles(p) * record_tiles(p) *
         kTileBytes;
}

std::size_t gate_sum_bytes(const KdaProblem& p) {
  if (p.gate == Gate::log) return 0;
  return static_cast<std::size_t>(chunk_slots(p)) * p.heads * 2 * padded_key_size(p) *
         sizeof(float);
}

}  // namespace

std::size_t workspace_size(const KdaBackwardProblem& p) {
  return plan_bytes(p) + 2 * record_bytes(p) + gate_sum_bytes(p);
}

BackwardWorkspace carve_workspace(const KdaBackwardProblem& p, void* workspace) {
  const KdaProblem& inputs = p;
  const Walk walk{.problem = inputs,
                  .schedule = p.packed ? carve_workspace(inputs, workspace) : Schedule{}};
  std::byte* records = static_cast<std::byte*>(workspace) + plan_bytes(p);
  BackwardWorkspace carved{.forwards = walk,
                           .backwards = walk,
                           .gate_sums = reinterpret_cast<float*>(records + 2 * record_bytes(p))};
  carved.forwards.schedule.records = records;
  carved.backwards.schedule.records = records + record_bytes(p);
  carved.backwards.problem.v = p.grad_out;
  carved.backwards.problem.initial_state = p.grad_final_state;
  carved.backwards.problem.final_state = p.grad_initial_state;
  return carved;
}

}  // namespace merganser::delta
