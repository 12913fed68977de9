#pragma once

#include "delta/kda/schedule.h"
#include "device/warp.cuh"

// How a block follows the schedule: its work tiles, and the chunks of each.
namespace merganser::delta::kda {

using namespace device;

// One segment for one head.
struct WorkTile {
  int head;
  int key_head;
  Segment segment;
  int sequence_begin;  // only where there are checkpoints
};

// Segments are traversed as `do { ... } while (advance(rest))`, so an empty one takes a single
// step, which carries its state across.
__device__ inline bool advance(TokenRange& rest) {
  rest.begin += kChunk;
  rest.length -= kChunk;
  return rest.length > 0;
}

// The same in either direction. `rest` always extends from its chunk to the segment's end.
__device__ inline TokenRange first_chunk(TokenRange segment, Pass pass) {
  const int skipped =
      pass == Pass::reverse_scan ? max(chunks_in(segment.length) - 1, 0) * kChunk : 0;
  return {segment.batch, segment.begin + skipped, segment.length - skipped};
}
__device__ inline bool advance(TokenRange& rest, int segment_begin, Pass pass) {
  if (pass != Pass::reverse_scan) return advance(rest);
  rest.begin -= kChunk;
  rest.length += kChunk;
  return rest.begin >= segment_begin;
}

__device__ constexpr bool uses_queries(Pass pass) {
  return pass == Pass::output || pass == Pass::reverse_scan;
}

// The persistent scheduler. A block's first work tile is fixed. Later ones come from an atomic
// counter if there is a plan, and otherwise by a grid stride.
class TileScheduler {
 public:
  __device__ TileScheduler(const KdaProblem& problem, const Schedule& schedule, Pass pass)
      : problem_(problem), schedule_(schedule), pass_(pass) {}

  [[nodiscard]] __device__ unsigned size() const {
    return (schedule_.plan != nullptr ? queue().segments : problem_.sequences) * problem_.heads;
  }

  // By one warp: the index to take after `index`.
  [[nodiscard]] __device__ unsigned claim_after(unsigned index) const {
    if (schedule_.plan == nullptr) return gridDim.x + index;
    const unsigned claimed = lane_index() == 0 ? atomicAdd(&queue().next, 1U) : 0;
    return gridDim.x + __shfl_sync(kAllLanes, claimed, 0);
  }

  // False once the work has run out.
  __device__ bool find(unsigned index, WorkTile& work) const {
    if (index >= size()) return false;
    const auto segment = static_cast<int>(index / problem_.heads);
    work.head = static_cast<int>(index % problem_.heads);
    work.key_head = problem_.key_head(work.head);
    if (schedule_.plan == nullptr) {
      work.segment = {{segment, 0, problem_.tokens}, segment, kCallersState, kCallersState};
    } else {
      work.segment = (pass_ == Pass::summary ? schedule_.plan->summary_segments
                                             : schedule_.output_segments)[segment];
    }
    work.sequence_begin =
        problem_.checkpoints.count > 0 ? problem_.range(work.segment.sequence).begin : 0;
    return true;
  }

 private:
  [[nodiscard]] __device__ Queue& queue() const {
    return schedule_.plan->queues[static_cast<int>(pass_)];
  }

  const KdaProblem& problem_;
  const Schedule& schedule_;
  Pass pass_;
};

}  // namespace merganser::delta::kda
