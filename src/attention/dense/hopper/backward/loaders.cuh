#pragma once

#include "attention/dense/hopper/backward/block.cuh"
#include "attention/dense/hopper/backward/segments.cuh"
#include "device/bulk_copy.cuh"

// The three warps that load. One claims jobs and streams the head operand, one streams the value
// operand, and one loads the owned rows.
namespace merganser::attention::dense::hopper::backward {

template <typename B>
class Loader {
 public:
  __device__ Loader(const Parameters& parameters, int warp)
      : p_(parameters),
        shared_(device::shared_storage<typename B::Shared>()),
        landed_(shared_.landed[warp]) {}

  __device__ __forceinline__ void stream_heads() {
    device::RingCursor stage(shared_.head_signals);
    int ticket = blockIdx.x;
#pragma unroll 1
    for (device::RingCursor slot(shared_.job_signals);; slot.advance()) {
      slot->emptied.wait(slot.lap().previous());
      Job& job = shared_.jobs[slot.index()];
      describe(ticket, job);
      __syncwarp();  // One lane wrote the job.
      slot->filled.signal();
      if (job.own.empty()) return;

      for_each_step(job, [&](int first, int head, int bitmap, Match match) {
        stage->emptied.wait(stage.lap().previous());
        if (device::elect_one())
          announce(job, {kind_of(job, first, bitmap, match), 0, first, head, bitmap},
                   shared_.notes[stage.index()], stage->filled);
        load_streamed(shared_.heads[stage.index()], p_.streamed_head, job, first, head, *stage);
        stage.advance();
      });
      stage->emptied.wait(stage.lap().previous());
      if (device::elect_one()) shared_.notes[stage.index()].step.kind = Step::end;
      stage->filled.signal();
      stage.advance();

      // Only now, so that the next longest job goes to the block that is free first.
      if (device::lane_index() == 0) ticket = gridDim.x + atomicAdd(&p_.queue.counts->taken, 1);
      ticket = device::uniform(ticket);
    }
  }

  __device__ __forceinline__ void stream_values() {
    device::RingCursor stage(shared_.value_signals);
    B::for_each_job(shared_, [&](const Job& job) {
      for_each_step(job, [&](int first, int head, int /*bitmap*/, Match /*match*/) {
        stage->emptied.wait(stage.lap().previous());
        load_streamed(shared_.values[stage.index()], p_.streamed_value, job, first, head, *stage);
        stage.advance();
      });
    });
  }

  __device__ __forceinline__ void load_owned() {
    constexpr int kHeadBlocks = B::kHeadSize / kBlockColumns;
    constexpr int kBlocks = kHeadBlocks + B::kValueSize / kBlockColumns;
    device::Lap lap;
    B::for_each_job(shared_, [&](const Job& job) {
      const auto for_each_box = [&](auto&& visit) {
        const int head = B::kSide == Rows::keys ? job.key_head : job.query_heads.begin;
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          const int column = (i < kHeadBlocks ? i : i - kHeadBlocks) * kBlockColumns;
          visit(i, i < kHeadBlocks ? p_.owned_head : p_.owned_value,
                device::tma::Corner{{job.batch, job.first, head, column}});
        }
      };
      if (device::elect_one()) {
        for_each_box([](int, const CUtensorMap& map, device::tma::Corner at) {
          device::tma::prefetch_to_l2(map, at);
        });
      }
      shared_.resident_signals.emptied.wait(lap.previous());
      // Only grad_q sums over the owned rows.
      const Range kept = B::kFused ? job.own : Range{job.first, job.first + B::kOwnedRows};
      load<kBlocks>(shared_.resident.head(), job.first, kept, shared_.resident_signals,
                    for_each_box);
      lap = lap.next();
    });
  }

 private:
  // Tickets go through the classes; within a class, through the slices; and within a slice through
  // the strips, so that jobs which run together stream the same rows.
  __device__ __forceinline__ void describe(int ticket, Job& job) const {
    const Queue& queue = p_.queue;
    const int end = queue.counts->ends[device::lane_index()];
    const int rank = __popc(__ballot_sync(device::kAllLanes, end * queue.slices <= ticket));
    const int before = rank == 0 ? 0 : __shfl_sync(device::kAllLanes, end, rank - 1);
    const unsigned strips = __shfl_sync(device::kAllLanes, end, rank) - before;
    if (device::lane_index() != 0) return;
    job.own = {};
    if (rank == Queue::kClasses) return;

    const unsigned within = ticket - before * queue.slices;
    const int slice = within / strips;
    const int index = queue.lists[std::int64_t{rank} * queue.strips + within % strips];
    job.place = slice * queue.strips + index;
    if constexpr (B::kSide == Rows::keys) {
      const int parts = p_.grad_k.parts;
      job.key_head = slice / parts;
      job.query_heads = {slice * p_.group / parts, (slice + 1) * p_.group / parts};
    } else {
      job.key_head = slice / p_.group;
      job.query_heads = {slice, slice + 1};
    }
    const Strip strip = p_.masks.strip(B::kSide, B::kOwnedRows, index);
    job.first = strip.first;
    job.own = strip.own;
    job.first_terms = p_.masks.first_strip(Rows::queries, p_.terms.height, strip.sequence);
    const Sequence sequence = p_.masks.sequence(strip.sequence);
    job.batch = sequence.batch;
    job.band = sequence.band;
  }

  // Calls visit(first row, query head, bitmap, how the segment ids match).
  template <typename Visit>
  __device__ __forceinline__ void for_each_step(const Job& job, Visit&& visit) const {
    const Band band = B::from_owner(job.band);
    const Range seen = band.keys_of(job.own);
    if (seen.empty()) return;
    const auto own_ids = SegmentBounds::of(p_.masks, B::kSide, job.batch, job.own);
    const auto match_at = [&](int first) {
      const Range rows = seen & Range{first, first + B::kStep};
      if (rows.empty()) return Match::none;
      return own_ids.match(SegmentBounds::of(p_.masks, other(B::kSide), job.batch, rows));
    };
    if (const BlockMask& blocks = p_.masks.blocks) {
#pragma unroll 1
      for (int head = job.query_heads.begin; head < job.query_heads.end; ++head) {
        const Range list = blocks.list(B::kSide, job.batch, head, job.first / kMaskBlock);
#pragma unroll 1
        for (int i = 0; i < list.size(); ++i) {
          const auto [block, bitmap] =
              blocks.entry(B::kSide, B::kSide == Rows::keys ? list.end - 1 - i : list.begin + i);
#pragma unroll 1
          for (int first = block * kMaskBlock; first < (block + 1) * kMaskBlock;
               first += B::kStep) {
            const Match match = match_at(first);
            if (match != Match::none) visit(first, head, bitmap, match);
          }
        }
      }
      return;
    }
    // Neighbouring jobs meet the same rows at the same time, and so find them in L2. Under a causal
    // mask all keys start with the last queries, and all queries with the first keys. In a window
    // each starts at a multiple of the number of its steps, and wraps around.
    const int lowest = (seen.begin - band.keys.begin) / B::kStep;
    const int highest = (seen.end - 1 - band.keys.begin) / B::kStep;
    const int count = highest - lowest + 1;
    int tile = B::kSide == Rows::keys ? highest : lowest;
    if (B::kSide == Rows::keys && seen.end < band.keys.end) tile -= highest % count;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int first = band.keys.begin + tile * B::kStep;
      if (const Match match = match_at(first); match != Match::none) {
#pragma unroll 1
        for (int head = job.query_heads.begin; head < job.query_heads.end; ++head)
          visit(first, head, BlockMask::kFull, match);
      }
      if constexpr (B::kSide == Rows::keys) {
        tile = tile == lowest ? highest : tile - 1;
      } else {
        ++tile;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Step::Kind kind_of(const Job& job, int first, int bitmap,
                                                              Match match) const {
    if (!p_.scoring.is_plain() || bitmap >= 0 || match != Match::all) return Step::general;
    const Range streamed{first, first + B::kStep};
    const Range owned =
        B::kSide == Rows::keys ? Range{job.first, job.first + B::kOwnedRows} : job.own;
    if (B::from_owner(job.band).covers(owned, streamed)) return Step::whole;
    // No query sees fewer keys than both the first and the last.
    const Range queries = B::kSide == Rows::keys ? streamed & job.band.queries : job.own;
    const int fewest =
        min(job.band.keys_of(queries.begin).size(), job.band.keys_of(queries.end - 1).size());
    const bool has_only_band = !p_.masks.blocks && !p_.masks.query_segments;
    return fewest > 1 && has_only_band ? Step::banded : Step::general;
  }

  // By one thread.
  __device__ __forceinline__ void announce(const Job& job, Step step, B::Notes& notes,
                                           device::Handover<>& filled) const {
    notes.step = step;
    if constexpr (B::kSide == Rows::keys) {
      const unsigned distance = step.first - p_.masks.origin(job.band.queries, B::kStep);
      const int place = step.head * p_.terms.strips + job.first_terms + distance / B::kStep;
      notes.step.place = place;
      const std::uint32_t barrier = filled.expect_bytes(2 * sizeof(notes.lse));
      const std::int64_t offset = std::int64_t{place} * B::kStep;
      device::tma::load_bytes(notes.lse, p_.terms.lse + offset, sizeof(notes.lse), barrier);
      device::tma::load_bytes(notes.row_sum, p_.terms.row_sum + offset, sizeof(notes.lse), barrier);
    }
  }

  template <int kBlocks>
  __device__ __forceinline__ void load_streamed(device::SwizzledMatrix<B::kStep> (&blocks)[kBlocks],
                                                const CUtensorMap& map, const Job& job, int first,
                                                int query_head, Signals& signals) {
    const int head = B::kSide == Rows::keys ? query_head : job.key_head;
    load<kBlocks>(blocks, first, B::from_owner(job.band).keys, signals, [&](auto&& visit) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        visit(i, map, device::tma::Corner{{job.batch, first, head, i * kBlockColumns}});
    });
  }

  // Rows of other sequences may hold NaN, which a product with zero would keep. So this warp waits
  // for a matrix that has some, and clears them before it hands the matrix over.
  template <int kBlocks, int kRows, typename ForEachBox>
  __device__ __forceinline__ void load(device::SwizzledMatrix<kRows>* blocks, int first, Range kept,
                                       Signals& signals, ForEachBox&& for_each_box) {
    const bool clears = p_.masks.is_packed() && (first < kept.begin || first + kRows > kept.end);
    device::Handover<>& next = clears ? landed_ : signals.filled;
    if (device::elect_one()) {
      const std::uint32_t barrier = next.expect_bytes(kBlocks * sizeof(*blocks));
      for_each_box([&](int i, const CUtensorMap& map, device::tma::Corner at) {
        device::tma::load(&blocks[i], map, at, barrier);
      });
    }
    next.signal();
    if (!clears) return;
    landed_.wait(landed_lap_);
    landed_lap_ = landed_lap_.next();
    constexpr int kRowLanes = kBlockColumns / kVectorWidth;
#pragma unroll 1
    for (int row = device::lane_index() / kRowLanes; row < kRows; row += kWarpSize / kRowLanes) {
      if (kept.contains(first + row)) continue;
      const int column = device::lane_index() % kRowLanes * kVectorWidth;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) *reinterpret_cast<uint4*>(blocks[i].at(row, column)) = {};
    }
    device::fence_async_proxy();
    signals.filled.signal();
  }

  const Parameters& p_;
  B::Shared& shared_;
  device::Handover<>& landed_;
  device::Lap landed_lap_;
};

}  // namespace merganser::attention::dense::hopper::backward
