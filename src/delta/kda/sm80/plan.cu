// The two small kernels around the passes of both GPU tiers: the planner and the chain. Planning on
// the device lets a captured graph replay with new boundaries.
#include <climits>
#include <type_traits>

#include "delta/common/slot_faults.cuh"
#include "delta/kda/halves.h"
#include "delta/kda/schedule.h"
#include "delta/kda/slot_uses.h"
#include "delta/kda/unused_rows.cuh"
#include "device/launch.cuh"
#include "device/sm80/mma.cuh"

namespace merganser::delta::kda {
namespace {

constexpr int kThreads = 256;
constexpr int kBuckets = 64;
// Past this many sequences, cutting is not worth looking for: they fill the card as they are.
constexpr int kMaxSequencesToCut = 1024;
static_assert(kThreads > kMaxCutsTimesHeads, "each thread tries one number of segments");

struct Shared {
  unsigned long long best;  // a time's bits, then its segment length
  int longest;
  int cuts;
  int chains;
  int summary_segments;
  bool faulty[kWarpSize];
  int bucket_offset[kBuckets];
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

// The longest segment, in chunks, that the fastest cutting allows.
__device__ int choose_segment_length(const auto& problem, const CostModel& cost, int max_cuts,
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
      atomicMin(&shared.best, time << 32 | static_cast<unsigned>(cutting.segment_chunks));
    }
  }
  __syncthreads();
  return static_cast<int>(shared.best & 0xffffffff);
}

// A sequence in near-equal segments of whole chunks.
struct Segments {
  TokenRange tokens;
  int count;

  __device__ Segments(TokenRange tokens, int segment_chunks)
      : tokens(tokens), count(max(ceil_div(chunks_in(tokens.length), segment_chunks), 1)) {}

  __device__ TokenRange operator[](int segment) const {
    const int chunks = chunks_in(tokens.length);
    const auto start = [&](int i) {
      return min((chunks / count * i + min(chunks % count, i)) * kChunk, tokens.length);
    };
    return {tokens.batch, tokens.begin + start(segment), start(segment + 1) - start(segment)};
  }
};

__device__ bool is_idle(const KdaProblem& /*problem*/, int /*sequence*/) { return false; }
__device__ bool is_idle(const Half& half, int sequence) { return half.is_idle(sequence); }

// Atomics decide where segments and summaries go. That changes who computes what, but no result.
template <typename Problem>
__device__ void write_plan(const Problem& problem, const Schedule& schedule, const CostModel& cost,
                           int max_cuts) {
  constexpr bool kIsHalf = std::is_same_v<Problem, Half>;
  __shared__ Shared shared;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) {
    shared.best = ULLONG_MAX;
    shared.longest = shared.cuts = shared.chains = shared.summary_segments = 0;
  }
  if (thread < kBuckets) shared.bucket_offset[thread] = 0;
  const bool all_faulty = !kIsHalf && boundaries_are_bad(problem);
  if constexpr (kIsHalf) __syncthreads();  // in place of that function's
  // The last warp has no boundaries to wait for.
  const bool compares_slots = !kIsHalf && planner_compares_slots(problem);
  if (compares_slots && thread >= kThreads - kWarpSize)
    shared.faulty[lane_index()] = has_conflict(problem);
  const int segment_chunks = choose_segment_length(problem, cost, max_cuts, shared);

  // A counting sort puts long segments first.
  const auto bucket = [&](const Segments& segments) {
    return kBuckets - 1 - chunks_in(segments[0].length) * (kBuckets - 1U) / segment_chunks;
  };
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    if (is_idle(problem, sequence)) continue;
    const Segments segments(problem.range(sequence), segment_chunks);
    atomicAdd(&shared.bucket_offset[bucket(segments)], segments.count);
  }
  __syncthreads();
  int segments_before = 0;
  for (int i = 0; i < min(thread, kBuckets); ++i) segments_before += shared.bucket_offset[i];
  __syncthreads();
  if (thread < kBuckets) shared.bucket_offset[thread] = segments_before;
  __syncthreads();

  Plan& plan = *schedule.plan;
  const bool in_place = problem.initial_state.data == problem.final_state.data;
  for (int sequence = thread; sequence < problem.sequences; sequence += kThreads) {
    if (is_idle(problem, sequence)) continue;
    const Segments segments(problem.range(sequence), segment_chunks);
    const int cuts = segments.count - 1;
    Segment* output =
        schedule.output_segments + atomicAdd(&shared.bucket_offset[bucket(segments)], cuts + 1);
    const bool faulty = all_faulty || (compares_slots && shared.faulty[sequence]);
    const int first_state = faulty ? kNanState : kCallersState;
    int source = first_state;
    if (cuts > 0) {
      const int first_cut = atomicAdd(&shared.cuts, cuts);
      plan.chains[atomicAdd(&shared.chains, 1)] = {first_cut, cuts};
      Segment* summary = plan.summary_segments +
                         atomicAdd(&shared.summary_segments, 2 * cuts - (in_place ? 0 : 1));
      // The last segment might overwrite the first state before the first segment has read it. So a
      // segment of no tokens copies it to the summary that the first cut, having no M, leaves free.
      if (in_place) {
        source = 2 * first_cut + 1;
        *summary++ = {
            {segments.tokens.batch, segments.tokens.begin, 0}, sequence, first_state, source};
      }
      for (int i = 0; i < cuts; ++i) {
        const int place = 2 * (first_cut + i);
        const TokenRange tokens = segments[i];
        *summary++ = {tokens, sequence, i == 0 ? first_state : kZeroState, place};
        if (i > 0) *summary++ = {tokens, sequence, kIdentityState, place + 1};
        *output++ = {tokens, sequence, source, kNoState};
        source = place;
      }
    }
    *output = {segments[cuts], sequence, source, kCallersState};
  }
  __syncthreads();
  if (thread == 0) {
    plan.queues[static_cast<int>(Pass::summary)] = {shared.summary_segments, 0};
    // Idle sequences have no segment, so a half's count is where the last bucket ends.
    for (const Pass pass : {Pass::output, Pass::forward_scan, Pass::reverse_scan}) {
      plan.queues[static_cast<int>(pass)] = {
          kIsHalf ? shared.bucket_offset[kBuckets - 1] : problem.sequences + shared.cuts, 0};
    }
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

__global__ void __launch_bounds__(kThreads)
    kda_plan_half_kernel(const __grid_constant__ Half half, const Schedule schedule,
                         const CostModel cost, int max_cuts) {
  write_plan(half, schedule, cost, max_cuts);
}

// A sum does not care in which order its terms come, nor a product how its columns are numbered.
// So a lane's four columns stand for four neighbours in memory, in the order that load_map needs.
__device__ AccFragment load_rows(const float* corner, int stride) {
  AccFragment tile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 row =
        reinterpret_cast<const float4*>(corner + fragment_row(half) * stride)[lane_index() % 4];
    tile(half, 0) = row.x;
    tile(half, 2) = row.y;
    tile(half, 1) = row.z;
    tile(half, 3) = row.w;
  }
  return tile;
}

__device__ void store_rows(const AccFragment& tile, float* corner, int stride) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    reinterpret_cast<float4*>(corner + fragment_row(half) * stride)[lane_index() % 4] = {
        tile(half, 0), tile(half, 2), tile(half, 1), tile(half, 3)};
  }
}

// A tile of M, from a summary, which holds M transposed. A lane's two rows are neighbours there.
__device__ AccFragment load_map(const float* corner) {
  AccFragment tile;
#pragma unroll
  for (int slot = 0; slot < 4; ++slot) {
    const int row = lane_index() % 4 * 4 + slot % 2 * 2 + slot / 2;
    const float2 pair =
        reinterpret_cast<const float2*>(corner + row * kSummarySize)[fragment_row(0)];
    tile(0, slot) = pair.x;
    tile(1, slot) = pair.y;
  }
  return tile;
}

// Turns the summaries into true states: S(c) = M(c) S(c - 1) + N(c), in float32. Value rows are
// independent, so a block takes 16 of them, and a warp 16 keys of the result.
//
// Segments write only the first kTiles x 16 keys of a summary.
template <int kTiles>
__global__ void __launch_bounds__(kTiles* kWarpSize)
    kda_chain_kernel(const Schedule schedule, int heads) {
  constexpr int kStride = kSummarySize + 16;  // spreads rows over the banks
  __shared__ float previous[2][kFragmentSize * kStride];

  if (static_cast<int>(blockIdx.z) >= schedule.plan->chain_count) return;
  const Chain chain = schedule.plan->chains[blockIdx.z];
  const int key = warp_index() * kFragmentSize;
  const auto summary = [&](int index) {
    return schedule.summaries +
           ((2 * chain.first_cut + index) * heads + blockIdx.y) * kSummarySize * kSummarySize;
  };
  const auto own_part = [&](int cut) {
    return summary(2 * cut) + blockIdx.x * kFragmentSize * kSummarySize + key;
  };
  const auto own_map = [&](int cut, int tile) {
    return summary(2 * cut + 1) + tile * kFragmentSize * kSummarySize + key;
  };

  // Each link loads the next one's operands while it multiplies.
  const int last = chain.cuts - 1;
  if (last == 0) return;
  AccFragment state = load_rows(own_part(0), kSummarySize);
  AccFragment offset = load_rows(own_part(1), kSummarySize);
  AccFragment map[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) map[i] = load_map(own_map(1, i));

  for (int cut = 1; cut <= last; ++cut) {
    float* rows = previous[cut % 2];
    store_rows(state, rows + key, kStride);
    __syncthreads();
    state = offset;
    const int next = min(cut + 1, last);
    offset = load_rows(own_part(next), kSummarySize);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      mma_fp32(state, load_rows(rows + i * kFragmentSize, kStride), map[i]);
      map[i] = load_map(own_map(next, i));
    }
    store_rows(state, own_part(cut), kSummarySize);
  }
}

}  // namespace

void launch_planner(const KdaProblem& problem, const Schedule& schedule, const CostModel& cost,
                    int max_cuts, const Context& context) {
  if (problem.is_half) {
    return device::launch(kda_plan_half_kernel, {.blocks = 1, .threads = kThreads}, context,
                          Half{problem}, schedule, cost, max_cuts);
  }
  const int zeroing_blocks = problem.packed && problem.out ? 2 * cost.blocks : 0;
  device::launch(kda_plan_kernel, {.blocks = dim3(1 + zeroing_blocks), .threads = kThreads},
                 context, problem, schedule, cost, max_cuts);
}

void launch_chain(const KdaProblem& problem, const Schedule& schedule, const Context& context) {
  const int max_chains = std::min(problem.sequences, cut_capacity(problem));
  const int tiles = padded_key_size(problem) / kFragmentSize;
  launch(tiles == 4 ? kda_chain_kernel<4> : kda_chain_kernel<8>,
         {.blocks = dim3(kSummarySize / kFragmentSize, problem.heads, max_chains),
          .threads = dim3(tiles * kWarpSize)},
         context, schedule, problem.heads);
}

void poison_faulty_sequences(const KdaProblem& problem, const Context& context) {
  if (slots_can_conflict(problem) && !planner_compares_slots(problem))
    launch_slot_faults(PrefillOnPool{problem}, context);
}

}  // namespace merganser::delta::kda
