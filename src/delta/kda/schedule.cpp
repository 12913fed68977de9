#include "delta/kda/schedule.h"

namespace merganser::delta::kda {

bool may_cut(const KdaProblem& problem, const CostModel& cost) {
  const int capacity = cut_capacity(problem);
  if (capacity == 0 || problem.batches > capacity) return false;
  const int chunks = chunks_in(problem.tokens);
  const auto cutting_into = [&](int segments) {
    Cutting cutting = candidate_cutting(chunks, segments);
    cutting.add(chunks, problem.batches);
    return cutting;
  };
  const float uncut = cost.time(cutting_into(1), problem.heads);
  for (int segments = 2; segments <= capacity + 1; ++segments) {
    const Cutting cutting = cutting_into(segments);
    if (cutting.cuts <= capacity && cost.time(cutting, problem.heads) < uncut) return true;
  }
  return false;
}

Schedule carve_plan(const KdaProblem& problem, WorkspaceCarver& carver) {
  constexpr std::size_t kAlignment = 256;
  const std::size_t segments = std::size_t{1} * problem.sequences + cut_capacity(problem);
  return {.plan = carver.take<Plan>(1, kAlignment),
          .output_segments = carver.take<Segment>(segments, kAlignment)};
}

Schedule carve_workspace(const KdaProblem& problem, WorkspaceCarver& carver) {
  const std::size_t cuts = cut_capacity(problem);
  if (cuts == 0 && !problem.packed && !problem.is_half) return {};
  Schedule schedule = carve_plan(problem, carver);
  schedule.summaries = carver.take<float>(2 * cuts * problem.heads * kSummarySize * kSummarySize);
  return schedule;
}

std::size_t workspace_size(const KdaProblem& problem) {
  WorkspaceCarver carver;
  carve_workspace(problem, carver);
  return carver.size();
}

}  // namespace merganser::delta::kda
