// Plans a call on the device, so that a captured graph replays with new boundaries.
#include <climits>

#include "delta/kda/schedule.h"
#include "delta/kda/slot_uses.h"
#include "delta/kda/unused_rows.cuh"
#include "delta/slot_faults.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

constexpr int kThreads = 256;
constexpr int kBuckets = 64;
// Past this many sequences, cutting is not worth looking for: they fill the card as they are.
constexpr int kMaxSequencesToCut = 1024;
static_assert(kThreads > kMaxCutsTimesHeads, "each thread tries one number of pieces");

struct Shared {
  unsigned long long best;  // a time's bits, then its piece length
  int longest;
  int cuts;
  int chains;
  int summary_runs;
  bool faulty[kWarpSize];
  int bucket_cursor[kBuckets];
  int chunks[kMaxSequencesToCut];
};

// By one warp, with a lane for each sequence.
__device__ bool has_conflict(const KdaProblem& problem) {
  const int sequence = lane_index();
  const bool exists = sequence < problem.sequences;
  const std::int64_t source = exists ? problem.initial_slot(sequence) : kNoSlot;
  const std::int64_t target = exists ? problem.final_slot(sequence) : kNoSlot;
  bool found = false;
#pragma unroll 1
  for (int other = 0; other < problem.sequences; ++other) {
    const std::int64_t slot = __shfl_sync(kAllLanes, target, other);
    found |= other != sequence && slot != kNoSlot && (slot == source || slot == target);
  }
  return found;
}

// The longest piece, in chunks, that the fastest cutting allows.
__device__ int choose_piece_length(const KdaProblem& problem, const CostModel& cost, int max_cuts,
                                   Shared& shared) {
  const int thread = static_cast<int>(threadIdx.x);
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    const int chunks = chunks_in(problem.range(sequence).length);
    if (sequence < kMaxSequencesToCut) shared.chunks[sequence] = chunks;
    atomicMax(&shared.longest, chunks);
  }
  __syncthreads();
  if (max_cuts == 0 || problem.sequences > kMaxSequencesToCut) return max(shared.longest, 1);

  if (thread <= max_cuts) {
    Cutting cutting = candidate_cutting(shared.longest, thread + 1);
    for (int sequence = 0; sequence < problem.sequences; ++sequence) {
      cutting.add(shared.chunks[sequence]);
    }
    if (cutting.cuts <= max_cuts) {
      // Positive floats order as their bits do.
      const unsigned long long time = __float_as_uint(cost.time(cutting, problem.heads));
      atomicMin(&shared.best, time << 32 | static_cast<unsigned>(cutting.piece_chunks));
    }
  }
  __syncthreads();
  return static_cast<int>(shared.best & 0xffffffff);
}

// A sequence in near-equal pieces of whole chunks.
struct Pieces {
  TokenRange tokens;
  int count;

  __device__ Pieces(TokenRange tokens, int piece_chunks)
      : tokens(tokens), count(max(ceil_div(chunks_in(tokens.length), piece_chunks), 1)) {}

  __device__ TokenRange operator[](int piece) const {
    const int chunks = chunks_in(tokens.length);
    const auto start = [&](int i) {
      return min((chunks / count * i + min(chunks % count, i)) * kChunk, tokens.length);
    };
    return {tokens.batch, tokens.begin + start(piece), start(piece + 1) - start(piece)};
  }
};

// Atomics decide where runs and slots go. That changes who computes what, but no result.
__device__ void write_plan(const KdaProblem& problem, const Schedule& schedule,
                           const CostModel& cost, int max_cuts) {
  __shared__ Shared shared;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) {
    shared.best = ULLONG_MAX;
    shared.longest = shared.cuts = shared.chains = shared.summary_runs = 0;
  }
  if (thread < kBuckets) shared.bucket_cursor[thread] = 0;
  const bool all_faulty = boundaries_are_bad(problem);
  // The last warp has no boundaries to wait for.
  const bool compares_slots = planner_compares_slots(problem);
  if (compares_slots && thread >= kThreads - kWarpSize)
    shared.faulty[lane_index()] = has_conflict(problem);
  const int piece_chunks = choose_piece_length(problem, cost, max_cuts, shared);

  // A counting sort puts long runs first.
  const auto bucket = [&](const Pieces& pieces) {
    return kBuckets - 1 - chunks_in(pieces[0].length) * (kBuckets - 1U) / piece_chunks;
  };
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    const Pieces pieces(problem.range(sequence), piece_chunks);
    atomicAdd(&shared.bucket_cursor[bucket(pieces)], pieces.count);
  }
  __syncthreads();
  int runs_before = 0;
  for (int i = 0; i < min(thread, kBuckets); ++i) runs_before += shared.bucket_cursor[i];
  __syncthreads();
  if (thread < kBuckets) shared.bucket_cursor[thread] = runs_before;
  __syncthreads();

  Plan& plan = *schedule.plan;
  const bool in_place = problem.initial_state.data == problem.final_state.data;
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    const Pieces pieces(problem.range(sequence), piece_chunks);
    const int cuts = pieces.count - 1;
    Run* output = schedule.output_runs + atomicAdd(&shared.bucket_cursor[bucket(pieces)], cuts + 1);
    const bool faulty = all_faulty || (compares_slots && shared.faulty[sequence]);
    const int first_state = faulty ? kNanState : kCallersState;
    int source = first_state;
    if (cuts > 0) {
      const int first_cut = atomicAdd(&shared.cuts, cuts);
      plan.chains[atomicAdd(&shared.chains, 1)] = {first_cut, cuts};
      Run* summary =
          plan.summary_runs + atomicAdd(&shared.summary_runs, 2 * cuts - (in_place ? 0 : 1));
      // The last piece might overwrite the first state before the first piece has read it. So a run
      // of no tokens copies it to the slot that the first cut has no M for.
      if (in_place) {
        source = 2 * first_cut + 1;
        *summary++ = {{pieces.tokens.batch, pieces.tokens.begin, 0}, sequence, first_state, source};
      }
      for (int i = 0; i < cuts; ++i) {
        const int slot = 2 * (first_cut + i);
        const TokenRange tokens = pieces[i];
        *summary++ = {tokens, sequence, i == 0 ? first_state : kZeroState, slot};
        if (i > 0) *summary++ = {tokens, sequence, kIdentityState, slot + 1};
        *output++ = {tokens, sequence, source, kNoState};
        source = slot;
      }
    }
    *output = {pieces[cuts], sequence, source, kCallersState};
  }
  __syncthreads();
  if (thread == 0) {
    plan.queues[static_cast<int>(Pass::summary)] = {shared.summary_runs, 0};
    for (const Pass pass : {Pass::output, Pass::replay, Pass::reverse})
      plan.queues[static_cast<int>(pass)] = {problem.sequences + shared.cuts, 0};
    plan.chain_count = shared.chains;
  }
}

__global__ void __launch_bounds__(kThreads)
    kda_plan_kernel(const __grid_constant__ KdaProblem problem, const Schedule schedule,
                    const CostModel cost, int max_cuts) {
  if (blockIdx.x == 0) {
    write_plan(problem, schedule, cost, max_cuts);
  } else {
    UnusedRows(problem, static_cast<int>(blockIdx.x) - 1, static_cast<int>(gridDim.x) - 1)
        .fill(problem.out, problem.heads, problem.value_size);
  }
}

}  // namespace

void launch_planner(const KdaProblem& problem, const Schedule& schedule, const CostModel& cost,
                    int max_cuts, const Context& context) {
  const int zeroing_blocks = problem.packed && problem.out ? 2 * cost.blocks : 0;
  device::launch(kda_plan_kernel, {.blocks = dim3(1 + zeroing_blocks), .threads = kThreads},
                 context, problem, schedule, cost, max_cuts);
}

void spoil_faulty_sequences(const KdaProblem& problem, const Context& context) {
  if (slots_can_conflict(problem) && !planner_compares_slots(problem))
    launch_slot_faults(PrefillOnPool{problem}, context);
}

}  // namespace merganser::delta
