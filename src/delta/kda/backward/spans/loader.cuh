#pragma once

#include "delta/kda/backward/spans/memory.cuh"
#include "delta/kda/record.cuh"
#include "device/bulk_copy.cuh"
#include "device/tma.cuh"

namespace merganser::delta::spans {

// Calls visit(slot, sequence, task) for each of the block's tasks, empty ones too.
__device__ void for_each_task(const KdaProblem& p, auto visit) {
  const int group = p.heads / p.key_heads;
  for (unsigned unit = blockIdx.x; unit < chunk_slots<kSpan>(p) * p.key_heads; unit += gridDim.x) {
    const auto slot = static_cast<int>(unit / p.key_heads);
    const auto key_head = static_cast<int>(unit % p.key_heads);
    const auto [tokens, sequence] = contents_of_slot<kSpan>(p, slot);
#pragma unroll 1
    for (int i = 0; i < group; ++i)
      visit(slot, sequence, Task{tokens, key_head * group + i, key_head, i == group - 1});
  }
}

__device__ inline void load_boxes(Box* boxes, const CUtensorMap& map, TokenRange tokens, int head,
                                  Handover<>& landed) {
  const std::uint32_t barrier = landed.expect_bytes(kBoxes * sizeof(Box));
  for (int box = 0; box < kBoxes; ++box)
    tma::load(boxes + box, map, {{tokens.batch, tokens.begin, head, box * kBoxChannels}}, barrier);
}

// By one lane: what one walk left of a span.
template <Pass kPass>
__device__ void load_records(const Parameters& parameters, Shared& shared, int sequence,
                             const Task& task) {
  constexpr bool kForwards = kPass == Pass::replay;
  constexpr int kSolvedBytes = kTokenTiles * kTileBytes;
  constexpr int kStateBytes = kSlices * kTileBytes;
  const KdaProblem& p = parameters.problem;
  const Walk& walk = kForwards ? parameters.workspace.forwards : parameters.workspace.backwards;
  const int chunks = chunks_in(task.tokens.length);
  const std::uint32_t barrier =
      shared.values_landed.expect_bytes(kSlices * (kStateBytes + chunks * kSolvedBytes));
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Record first(p, walk.schedule, chunk_slot(p, sequence, task.tokens.begin) + chunk,
                       task.head, 0);
#pragma unroll 1
    for (int i = 0; i < kSlices; ++i) {
      const Record record = first.after<kSlices>(i);
      ValueSlice& slice = shared.slices[i];
      tma::load_bytes((kForwards ? slice.u : slice.y).tiles[chunk * kTokenTiles],
                      record.solved_tiles(), kSolvedBytes, barrier);
      if (chunk == (kForwards ? 0 : chunks - 1)) {
        tma::load_bytes(kForwards ? &slice.state : &slice.state_gradient, record.state_tiles(),
                        kStateBytes, barrier);
      }
    }
  }
}

// One warp loads what belongs to each walk. The forward one also has the keys, and labels the task.
template <Pass kPass>
__device__ void loader_role(const Parameters& parameters, Shared& shared) {
  constexpr bool kForwards = kPass == Pass::replay;
  Lap values_lap, keys_lap;
  bool needs_keys = true;
  const auto begin = [&](const Task& task) {
    shared.values_spent.wait(values_lap.previous());
    values_lap = values_lap.next();
    if (kForwards && lane_index() == 0) shared.task = task;
  };
  for_each_task(parameters.problem, [&](int /*slot*/, int sequence, const Task& task) {
    if (task.tokens.length == 0) return;
    begin(task);
    if (elect_one()) {
      load_records<kPass>(parameters, shared, sequence, task);
      load_boxes(kForwards ? shared.v : shared.grad_out,
                 kForwards ? parameters.v : parameters.grad_out, task.tokens, task.head,
                 shared.values_landed);
    }
    shared.values_landed.signal();

    if (kForwards && needs_keys) {
      shared.keys_spent.wait(keys_lap.previous());
      keys_lap = keys_lap.next();
      if (elect_one()) {
        load_boxes(shared.q, parameters.q, task.tokens, task.key_head, shared.keys_landed);
        load_boxes(shared.k, parameters.k, task.tokens, task.key_head, shared.keys_landed);
      }
      shared.keys_landed.signal();
    }
    needs_keys = task.has_last_head;
  });
  begin({});
  shared.values_landed.signal();
}

}  // namespace merganser::delta::spans
