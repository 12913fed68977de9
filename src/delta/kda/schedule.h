#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "delta/kda/problem.h"

// How the GPU tiers divide a call among blocks. The unit is a run: consecutive tokens of one
// sequence, walked once for each head.
//
// When sequences x heads cannot fill the card, long sequences are cut into pieces. A piece maps a
// state S to M S + N. Summary runs find M (from the identity, with zero values) and N (from zero),
// a chain turns those into each piece's true first state, and output runs start from there.
namespace merganser::delta {

inline constexpr int kChunk = 32;         // tokens that a run takes at a time
inline constexpr int kSpan = 2 * kChunk;  // that Hopper's gated delta rule differentiates at a time

inline constexpr int kSlotSize = 128;  // M and N are kept in square slots of this size
inline constexpr int kMaxCutsTimesHeads = 160;
inline constexpr int kMinPieceChunks = 4;

// Where a run's state starts or ends, if not in a slot.
enum StatePlace : std::int8_t {
  kCallersState = -1,  // initial_state or final_state
  kZeroState = -2,
  kIdentityState = -3,  // the run also takes its values to be zero
  kNoState = -4,
  kNanState = -5,  // for bad boundaries, or slots that conflict
};

struct Run {
  TokenRange tokens;
  int sequence;
  int source;  // a slot or a StatePlace
  int target;
};

// The cuts of one sequence. Cut c owns slots 2c (N, and then the state) and 2c + 1 (M).
struct Chain {
  int first_cut;
  int cuts;
};

// Blocks claim items (run x heads + head) from `next`, longest runs first.
struct Queue {
  int runs;
  unsigned next;
};

// The last two are the walks of the backward pass. They take the output pass's runs, uncut.
enum class Pass : std::uint8_t { summary, output, replay, reverse };

// What the planner writes at the start of the workspace.
struct Plan {
  Queue queues[4];  // by Pass
  int chain_count;
  Chain chains[kMaxCutsTimesHeads];
  Run summary_runs[2 * kMaxCutsTimesHeads];
};

// With no plan, the runs are the batch's rows, and blocks take them in turn.
struct Schedule {
  Plan* plan = nullptr;
  Run* output_runs = nullptr;
  float* slots = nullptr;   // [2 x cuts, heads, kSlotSize (V), kSlotSize (K)]
  void* records = nullptr;  // of a walk: [chunk slots, heads, value tiles, record tiles]
};

MERGANSER_HOST_DEVICE constexpr int chunks_in(int tokens) { return ceil_div(tokens, kChunk); }

// The GPU tiers pad keys with zeros to one of three sizes.
MERGANSER_HOST_DEVICE constexpr int padded_key_size(const KdaProblem& problem) {
  if (problem.key_size <= 64) return 64;
  return problem.key_size <= 128 ? 128 : 256;
}

// Each chunk has a slot for its records. A packed sequence may end in part of a chunk, so each
// adds one slot to those of the whole row. An empty sequence has one chunk. With another kTokens,
// these number the spans in the same way.
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE int slots_per_row(const KdaProblem& p) {
  return p.packed || p.tokens == 0 ? 1 : ceil_div(p.tokens, kTokens);
}
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE std::int64_t chunk_slot(const KdaProblem& p, int sequence, int token) {
  return std::int64_t{sequence} * slots_per_row<kTokens>(p) + token / kTokens;
}
template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE std::int64_t chunk_slots(const KdaProblem& p) {
  return chunk_slot<kTokens>(p, p.sequences, p.packed ? p.tokens : 0);
}

struct SlotContents {
  TokenRange tokens;  // none in the gaps between packed sequences
  int sequence;
};

template <int kTokens = kChunk>
MERGANSER_HOST_DEVICE SlotContents contents_of_slot(const KdaProblem& p, int slot) {
  int sequence = slot / slots_per_row<kTokens>(p);
  if (p.packed) {
    if (p.sequences == 0) return {};
    sequence = 0;
    for (int end = p.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (chunk_slot<kTokens>(p, middle, p.boundary(middle)) <= slot ? sequence : end) = middle;
    }
  }
  const TokenRange all = p.range(sequence);
  const std::int64_t skipped = (slot - chunk_slot<kTokens>(p, sequence, all.begin)) * kTokens;
  if (skipped < 0 || skipped >= all.length) return {};
  const int left = all.length - static_cast<int>(skipped);
  return {{all.batch, all.begin + static_cast<int>(skipped), left < kTokens ? left : kTokens},
          sequence};
}

// A record is made of tiles of 16 x 16 in bfloat16; see record.cuh.
inline constexpr int kTileBytes = 512;
inline constexpr int kTokenTiles = kChunk / 16;
MERGANSER_HOST_DEVICE inline int value_tiles(const KdaProblem& p) {
  return ceil_div(p.value_size, 16);
}
MERGANSER_HOST_DEVICE inline int record_tiles(const KdaProblem& p) {
  return kTokenTiles + padded_key_size(p) / 16;
}

// The most cuts that a call may make; the workspace has room for them.
MERGANSER_HOST_DEVICE inline int cut_capacity(const KdaProblem& problem) {
  if (problem.batch_invariant || problem.heads == 0 || problem.key_size > kSlotSize ||
      problem.value_size > kSlotSize)
    return 0;
  const std::int64_t by_length =
      std::int64_t{problem.batches} * (chunks_in(problem.tokens) / kMinPieceChunks);
  const int by_heads = kMaxCutsTimesHeads / problem.heads;
  const int cuts = by_length < by_heads ? static_cast<int>(by_length) : by_heads;
  return cuts < 2 ? 0 : cuts;  // A single cut leaves the two halves to run one after the other.
}

// What cutting sequences into pieces of at most `piece_chunks` would take, for one head.
struct Cutting {
  int piece_chunks;
  int sequences = 0;
  int cuts = 0;
  int longest_chain = 0;
  int summary_runs = 0;
  std::int64_t chunks = 0;

  MERGANSER_HOST_DEVICE void add(int sequence_chunks, int count = 1) {
    const int own_cuts = sequence_chunks > piece_chunks ? (sequence_chunks - 1) / piece_chunks : 0;
    sequences += count;
    cuts += count * own_cuts;
    longest_chain = own_cuts > longest_chain ? own_cuts : longest_chain;
    // The first piece starts from a known state, so it needs no M.
    if (own_cuts > 0) summary_runs += count * (2 * own_cuts - 1);
    chunks += std::int64_t{count} * sequence_chunks;
  }
};

// Estimates time in units of one chunk of an output run.
struct CostModel {
  int blocks;           // that the card runs at once
  float summary_chunk;  // one chunk of a summary run
  float paired_chunk;   // one chunk of an output run, where each run can have two blocks
  float run_start;      // filling the pipeline and moving the state
  float chain_link;

  [[nodiscard]] MERGANSER_HOST_DEVICE float time(const Cutting& cutting, int heads) const {
    const auto piece = static_cast<float>(cutting.piece_chunks);
    const auto waves = [&](int runs) {
      return static_cast<float>(ceil_div<std::int64_t>(std::int64_t{runs} * heads, blocks));
    };
    // Full-length pieces go in waves; shorter runs fill the gaps until the card is full.
    const bool paired = std::int64_t{2} * (cutting.sequences + cutting.cuts) * heads <= blocks;
    const float longest =
        waves(cutting.cuts + 1) * (piece * (paired ? paired_chunk : 1) + run_start);
    const float average = static_cast<float>(cutting.chunks * heads) / static_cast<float>(blocks);
    const float output = longest > average ? longest : average;
    if (cutting.cuts == 0) return output;
    return waves(cutting.summary_runs) * (piece * summary_chunk + run_start) +
           static_cast<float>(cutting.longest_chain) * chain_link + run_start + output;
  }
};

// The candidate that cuts the longest sequence into `pieces`.
MERGANSER_HOST_DEVICE inline Cutting candidate_cutting(int longest_chunks, int pieces) {
  const int piece_chunks = ceil_div(longest_chunks, pieces);
  return {.piece_chunks = piece_chunks > kMinPieceChunks ? piece_chunks : kMinPieceChunks};
}

// Whether cutting can pay. Packed lengths are unknown here, so one long sequence is assumed.
bool may_cut(const KdaProblem& problem, const CostModel& cost);

// Of the plan and its list of runs.
std::size_t plan_bytes(const KdaProblem& problem);
std::size_t workspace_size(const KdaProblem& problem);
Schedule carve_workspace(const KdaProblem& problem, void* workspace);

using PassLauncher = void (*)(const KdaProblem&, const Schedule&, Pass, int blocks, const Context&);

// The launches of one call: plan, summary pass, chain and output pass, less those it can skip.
void run_passes(const KdaProblem& problem, const CostModel& cost, PassLauncher launch_pass,
                const Context& context);

// Also zeroes the output rows that lie outside every packed sequence.
void launch_planner(const KdaProblem& problem, const Schedule& schedule, const CostModel& cost,
                    int max_cuts, const Context& context);
void launch_chain(const KdaProblem& problem, const Schedule& schedule, const Context& context);

}  // namespace merganser::delta
