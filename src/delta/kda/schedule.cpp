#include "delta/kda/schedule.h"

namespace merganser::delta {
namespace {

constexpr std::size_t aligned(std::size_t bytes) { return ceil_div<std::size_t>(bytes, 256) * 256; }

std::size_t run_list_bytes(const KdaProblem& problem) {
  return aligned((std::size_t{1} * problem.sequences + cut_capacity(problem)) * sizeof(Run));
}

}  // namespace

bool may_cut(const KdaProblem& problem, const CostModel& cost) {
  const int capacity = cut_capacity(problem);
  if (capacity == 0 || problem.batches > capacity) return false;
  const int chunks = chunks_in(problem.tokens);
  const auto cutting_into = [&](int pieces) {
    Cutting cutting = candidate_cutting(chunks, pieces);
    cutting.add(chunks, problem.batches);
    return cutting;
  };
  const float uncut = cost.time(cutting_into(1), problem.heads);
  for (int pieces = 2; pieces <= capacity + 1; ++pieces) {
    const Cutting cutting = cutting_into(pieces);
    if (cutting.cuts <= capacity && cost.time(cutting, problem.heads) < uncut) return true;
  }
  return false;
}

std::size_t plan_bytes(const KdaProblem& problem) {
  return aligned(sizeof(Plan)) + run_list_bytes(problem);
}

std::size_t workspace_size(const KdaProblem& problem) {
  const std::size_t cuts = cut_capacity(problem);
  if (cuts == 0 && !problem.packed) return 0;
  return plan_bytes(problem) + 2 * cuts * problem.heads * kSlotSize * kSlotSize * sizeof(float);
}

Schedule carve_workspace(const KdaProblem& problem, void* workspace) {
  auto* runs = static_cast<std::byte*>(workspace) + aligned(sizeof(Plan));
  return {.plan = static_cast<Plan*>(workspace),
          .output_runs = reinterpret_cast<Run*>(runs),
          .slots = reinterpret_cast<float*>(runs + run_list_bytes(problem))};
}

}  // namespace merganser::delta
