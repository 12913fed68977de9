#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "core/workspace.h"
#include "delta/kda/problem.h"

// How the GPU tiers divide a call among blocks. The unit is a segment: consecutive tokens of one
// sequence, scanned once for each head.
//
// When sequences x heads cannot fill the card, long sequences are cut into several, as in context
// parallelism. A segment maps a state S to M S + N. The summary pass finds M (from the identity,
// with zero values) and N (from zero), the chain kernel scans those into each segment's true first
// state, and the output pass starts from there.
namespace merganser::delta::kda {

inline constexpr int kChunk = 32;              // tokens in a step of the chunkwise recurrence
inline constexpr int kChunkPair = 2 * kChunk;  // that the sm90 GDN backward takes at a time

inline constexpr int kSummarySize = 128;  // M and N are padded to squares of this size
inline constexpr int kMaxCutsTimesHeads = 160;
inline constexpr int kMinSegmentChunks = 4;

// Where a segment's state starts or ends, if not in a summary.
enum StatePlace : std::int8_t {
  kCallersState = -1,  // initial_state or final_state
  kZeroState = -2,
  kIdentityState = -3,  // the segment also takes its values to be zero
  kNoState = -4,
  kNanState = -5,  // for bad boundaries, or slots that conflict
};

struct Segment {
  TokenRange tokens;
  int sequence;
  int source;  // a summary's index or a StatePlace
  int target;
};

// The cuts of one sequence. Cut c owns summaries 2c (N, and then the state) and 2c + 1 (M).
struct Chain {
  int first_cut;
  int cuts;
};

// Blocks claim work tiles (segment x heads + head) from `next`, longest segments first.
struct Queue {
  int segments;
  unsigned next;
};

// The last two are the backward pass's scans. They take the output pass's segments, uncut.
enum class Pass : std::uint8_t { summary, output, forward_scan, reverse_scan };

// What the planner writes at the start of the workspace.
struct Plan {
  Queue queues[4];  // by Pass
  int chain_count;
  Chain chains[kMaxCutsTimesHeads];
  Segment summary_segments[2 * kMaxCutsTimesHeads];
};

// With no plan, the segments are the batch's rows, and blocks take them by a grid stride.
struct Schedule {
  Plan* plan = nullptr;
  Segment* output_segments = nullptr;
  float* summaries = nullptr;    // [2 x cuts, heads, kSummarySize (V), kSummarySize (K)]
  void* chunk_states = nullptr;  // of a scan: [chunks, heads, value_tiles, chunk_state_tiles]
};

MERGANSER_HOST_DEVICE constexpr int chunks_in(int tokens) { return ceil_div(tokens, kChunk); }

// The GPU tiers pad keys with zeros to one of three sizes.
MERGANSER_HOST_DEVICE constexpr int padded_key_size(const KdaProblem& problem) {
  if (problem.key_size <= 64) return 64;
  return problem.key_size <= 128 ? 128 : 256;
}

// Each chunk has an index among the saved states. A packed sequence may end in part of a chunk, so
// each adds one index to those of the whole row. An empty sequence has one chunk. With another
// kTokens, these number pairs of chunks in the same way.
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE int chunks_per_row(const KdaProblem& p) {
  return p.packed || p.tokens == 0 ? 1 : ceil_div(p.tokens, kTokens);
}
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE std::int64_t chunk_index(const KdaProblem& p, int sequence, int token) {
  return std::int64_t{sequence} * chunks_per_row<kTokens>(p) + token / kTokens;
}
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE std::int64_t chunk_count(const KdaProblem& p) {
  return chunk_index<kTokens>(p, p.sequences, p.packed ? p.tokens : 0);
}

struct ChunkTokens {
  TokenRange tokens;  // none in the gaps between packed sequences
  int sequence;
};

template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE ChunkTokens find_chunk(const KdaProblem& p, int chunk) {
  int sequence = chunk / chunks_per_row<kTokens>(p);
  if (p.packed) {
    if (p.sequences == 0) return {};
    sequence = 0;
    for (int end = p.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (chunk_index<kTokens>(p, middle, p.boundary(middle)) <= chunk ? sequence : end) = middle;
    }
  }
  const TokenRange all = p.range(sequence);
  const std::int64_t skipped = (chunk - chunk_index<kTokens>(p, sequence, all.begin)) * kTokens;
  if (skipped < 0 || skipped >= all.length) return {};
  const int left = all.length - static_cast<int>(skipped);
  return {{all.batch, all.begin + static_cast<int>(skipped), left < kTokens ? left : kTokens},
          sequence};
}

// A ChunkState is made of tiles of 16 x 16 in bfloat16; see chunk_state.cuh.
inline constexpr int kTileBytes = 512;
inline constexpr int kTokenTiles = kChunk / 16;
MERGANSER_HOST_DEVICE inline int value_tiles(const KdaProblem& p) {
  return ceil_div(p.value_size, 16);
}
MERGANSER_HOST_DEVICE inline int chunk_state_tiles(const KdaProblem& p) {
  return kTokenTiles + padded_key_size(p) / 16;
}

// The most cuts that a call may make; the workspace has room for them.
MERGANSER_HOST_DEVICE inline int cut_capacity(const KdaProblem& problem) {
  if (problem.batch_invariant || problem.heads == 0 || problem.key_size > kSummarySize ||
      problem.value_size > kSummarySize)
    return 0;
  const std::int64_t by_length =
      std::int64_t{problem.batches} * (chunks_in(problem.tokens) / kMinSegmentChunks);
  const int by_heads = kMaxCutsTimesHeads / problem.heads;
  const int cuts = by_length < by_heads ? static_cast<int>(by_length) : by_heads;
  return cuts < 2 ? 0 : cuts;  // A single cut leaves the two halves to run one after the other.
}

// What cutting sequences into segments of at most `segment_chunks` would take, for one head.
struct Cutting {
  int segment_chunks;
  int sequences = 0;
  int cuts = 0;
  int longest_chain = 0;
  int summary_segments = 0;
  std::int64_t chunks = 0;

  MERGANSER_HOST_DEVICE void add(int sequence_chunks, int count = 1) {
    const int own_cuts =
        sequence_chunks > segment_chunks ? (sequence_chunks - 1) / segment_chunks : 0;
    sequences += count;
    cuts += count * own_cuts;
    longest_chain = own_cuts > longest_chain ? own_cuts : longest_chain;
    // The first segment starts from a known state, so it needs no M.
    if (own_cuts > 0) summary_segments += count * (2 * own_cuts - 1);
    chunks += std::int64_t{count} * sequence_chunks;
  }
};

// Estimates time in units of one chunk of an output segment.
struct CostModel {
  int blocks;           // that the card runs at once
  float summary_chunk;  // one chunk of a summary segment
  float paired_chunk;   // one chunk of an output segment, where each segment can have two blocks
  float segment_start;  // filling the pipeline and moving the state
  float chain_link;

  [[nodiscard]] MERGANSER_HOST_DEVICE float time(const Cutting& cutting, int heads) const {
    const auto segment = static_cast<float>(cutting.segment_chunks);
    const auto waves = [&](int segments) {
      return static_cast<float>(ceil_div<std::int64_t>(std::int64_t{segments} * heads, blocks));
    };
    // Full-length segments go in waves; shorter ones fill the gaps until the card is full.
    const bool paired = std::int64_t{2} * (cutting.sequences + cutting.cuts) * heads <= blocks;
    const float longest =
        waves(cutting.cuts + 1) * (segment * (paired ? paired_chunk : 1) + segment_start);
    const float average = static_cast<float>(cutting.chunks * heads) / static_cast<float>(blocks);
    const float output = longest > average ? longest : average;
    if (cutting.cuts == 0) return output;
    return waves(cutting.summary_segments) * (segment * summary_chunk + segment_start) +
           static_cast<float>(cutting.longest_chain) * chain_link + segment_start + output;
  }
};

// The candidate that cuts the longest sequence into `segments`.
MERGANSER_HOST_DEVICE inline Cutting candidate_cutting(int longest_chunks, int segments) {
  const int segment_chunks = ceil_div(longest_chunks, segments);
  return {.segment_chunks =
              segment_chunks > kMinSegmentChunks ? segment_chunks : kMinSegmentChunks};
}

// Whether cutting can pay. Packed lengths are unknown here, so one long sequence is assumed.
bool may_cut(const KdaProblem& problem, const CostModel& cost);

// Only the plan and its list of segments.
Schedule carve_plan(const KdaProblem& problem, WorkspaceCarver& carver);
Schedule carve_workspace(const KdaProblem& problem, WorkspaceCarver& carver);
std::size_t workspace_size(const KdaProblem& problem);

using PassLauncher = void (*)(const KdaProblem&, const Schedule&, Pass, int blocks, const Context&);

// The sm80 kernel takes its pass at run time, so the backward pass launches it too.
void launch_pass_sm80(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                      const Context& context);

// The launches of one call: plan, summary pass, chain and output pass, less those it can skip.
void run_passes(const KdaProblem& problem, const CostModel& cost, PassLauncher launch_pass,
                const Context& context);

// Also zeroes the output rows that lie outside every packed sequence.
void launch_planner(const KdaProblem& problem, const Schedule& schedule, const CostModel& cost,
                    int max_cuts, const Context& context);
void launch_chain(const KdaProblem& problem, const Schedule& schedule, const Context& context);

}  // namespace merganser::delta::kda
