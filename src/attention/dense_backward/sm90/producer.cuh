#pragma once

#include <climits>
#include <cstdint>

#include "attention/dense_backward/sm90/config.cuh"
#include "device/sm90/tma.cuh"

// The three producer warps. One claims work tiles and streams the qk operand, one streams the vdo
// operand, and one loads the owned rows.
namespace merganser::attention::dense_backward::sm90 {

// How many of some queries have the segment ids of some keys.
enum class Match : std::uint8_t { none, some, all };

// The bounds of the segment ids of some rows. An id that is no int lifts them.
struct SegmentBounds {
  int lowest = 0;
  int highest = 0;

  // By a whole warp. Without segment ids, all rows have the same.
  __device__ __forceinline__ static SegmentBounds of(const Masks& masks, Rows side, int batch,
                                                     Range rows) {
    if (!masks.query_segments) return {};
    int lowest = INT_MAX;
    int highest = INT_MIN;
    // The same trips for all lanes, which keeps the producers in uniform registers.
#pragma unroll 1
    for (int first = rows.begin; first < rows.end; first += kWarpSize) {
      const int row = min(first + device::lane_index(), rows.end - 1);
      const std::int64_t id = masks.segment(side, batch, row);
      const auto narrow = static_cast<int>(id);
      lowest = min(lowest, narrow == id ? narrow : INT_MIN);
      highest = max(highest, narrow == id ? narrow : INT_MAX);
    }
    return {__reduce_min_sync(device::kAllLanes, lowest),
            __reduce_max_sync(device::kAllLanes, highest)};
  }

  // In doubt, `some`.
  [[nodiscard]] __device__ Match match(SegmentBounds other) const {
    if (highest < other.lowest || other.highest < lowest) return Match::none;
    return lowest == highest && other.lowest == other.highest ? Match::all : Match::some;
  }
};

template <typename C>
class Producer {
 public:
  __device__ Producer(const Parameters& parameters, int warp)
      : p_(parameters),
        shared_(device::shared_storage<typename C::SharedStorage>()),
        landed_(shared_.landed[warp]) {}

  __device__ __forceinline__ void stream_qk() {
    device::PipelineState stage(shared_.qk_pipeline.stages);
    int ticket = blockIdx.x;
#pragma unroll 1
    for (device::PipelineState state(shared_.work_pipeline.stages);; state.advance()) {
      state.producer_acquire();
      WorkTile& work = shared_.work_tiles[state.index()];
      decode_ticket(ticket, work);
      __syncwarp();  // One lane wrote the work tile.
      state.producer_commit();
      if (work.own.empty()) return;

      for_each_step(work, [&](int first, int head, int bitmap, Match match) {
        stage.producer_acquire();
        if (device::elect_one())
          write_step_info(work, {kind_of(work, first, bitmap, match), 0, first, head, bitmap},
                          shared_.info[stage.index()], stage->full);
        load_streamed(shared_.qk[stage.index()], p_.streamed_qk, work, first, head, *stage);
        stage.advance();
      });
      stage.producer_acquire();
      if (device::elect_one()) shared_.info[stage.index()].step.kind = Step::end;
      stage.producer_commit();
      stage.advance();

      // Only now, so that the next longest work tile goes to the block that is free first.
      if (device::lane_index() == 0) ticket = gridDim.x + atomicAdd(&p_.queue.counts->taken, 1);
      ticket = device::uniform(ticket);
    }
  }

  __device__ __forceinline__ void stream_vdo() {
    device::PipelineState stage(shared_.vdo_pipeline.stages);
    C::for_each_work_tile(shared_, [&](const WorkTile& work) {
      for_each_step(work, [&](int first, int head, int /*bitmap*/, Match /*match*/) {
        stage.producer_acquire();
        load_streamed(shared_.vdo[stage.index()], p_.streamed_vdo, work, first, head, *stage);
        stage.advance();
      });
    });
  }

  __device__ __forceinline__ void load_owned() {
    constexpr int kHeadBlocks = C::kHeadSize / kBlockColumns;
    constexpr int kBlocks = kHeadBlocks + C::kValueSize / kBlockColumns;
    device::Phase phase;
    C::for_each_work_tile(shared_, [&](const WorkTile& work) {
      const auto for_each_box = [&](auto&& visit) {
        const int head = C::kSide == Rows::keys ? work.key_head : work.query_heads.begin;
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          const int column = (i < kHeadBlocks ? i : i - kHeadBlocks) * kBlockColumns;
          visit(i, i < kHeadBlocks ? p_.owned_qk : p_.owned_vdo,
                device::tma::Coordinates{{work.batch, work.first, head, column}});
        }
      };
      if (device::elect_one()) {
        for_each_box([](int, const CUtensorMap& map, device::tma::Coordinates at) {
          device::tma::prefetch_to_l2(map, at);
        });
      }
      shared_.owned_barriers.producer_acquire(phase);
      // Only grad_q sums over the owned rows.
      const Range kept = C::kFused ? work.own : Range{work.first, work.first + C::kOwnedRows};
      load<kBlocks>(shared_.resident.qk(), work.first, kept, shared_.owned_barriers, for_each_box);
      phase = phase.next();
    });
  }

 private:
  // Tickets go through the classes; within a class, through the slices; and within a slice through
  // the row blocks, so that work tiles which run together stream the same rows.
  __device__ __forceinline__ void decode_ticket(int ticket, WorkTile& work) const {
    const TileQueue& queue = p_.queue;
    const int end = queue.counts->ends[device::lane_index()];
    const int rank = __popc(__ballot_sync(device::kAllLanes, end * queue.slices <= ticket));
    const int before = rank == 0 ? 0 : __shfl_sync(device::kAllLanes, end, rank - 1);
    const unsigned row_blocks = __shfl_sync(device::kAllLanes, end, rank) - before;
    if (device::lane_index() != 0) return;
    work.own = {};
    if (rank == TileQueue::kClasses) return;

    const unsigned within = ticket - before * queue.slices;
    const int slice = within / row_blocks;
    const int index = queue.lists[std::int64_t{rank} * queue.row_blocks + within % row_blocks];
    work.block_index = slice * queue.row_blocks + index;
    if constexpr (C::kSide == Rows::keys) {
      const int splits = p_.grad_k.splits;
      work.key_head = slice / splits;
      work.query_heads = {slice * p_.group / splits, (slice + 1) * p_.group / splits};
    } else {
      work.key_head = slice / p_.group;
      work.query_heads = {slice, slice + 1};
    }
    const RowBlock row_block = p_.masks.row_block(C::kSide, C::kOwnedRows, index);
    work.first = row_block.first;
    work.own = row_block.own;
    work.first_terms = p_.masks.first_row_block(Rows::queries, p_.terms.height, row_block.sequence);
    const Sequence sequence = p_.masks.sequence(row_block.sequence);
    work.batch = sequence.batch;
    work.band = sequence.band;
  }

  // Calls visit(first row, query head, bitmap, how the segment ids match).
  template <typename Visit>
  __device__ __forceinline__ void for_each_step(const WorkTile& work, Visit&& visit) const {
    const Band band = C::from_owner(work.band);
    const Range seen = band.keys_of(work.own);
    if (seen.empty()) return;
    const auto own_ids = SegmentBounds::of(p_.masks, C::kSide, work.batch, work.own);
    const auto match_at = [&](int first) {
      const Range rows = seen & Range{first, first + C::kStep};
      if (rows.empty()) return Match::none;
      return own_ids.match(SegmentBounds::of(p_.masks, other(C::kSide), work.batch, rows));
    };
    if (const BlockMask& blocks = p_.masks.blocks) {
#pragma unroll 1
      for (int head = work.query_heads.begin; head < work.query_heads.end; ++head) {
        const Range list = blocks.list(C::kSide, work.batch, head, work.first / kMaskBlock);
#pragma unroll 1
        for (int i = 0; i < list.size(); ++i) {
          const auto [block, bitmap] =
              blocks.entry(C::kSide, C::kSide == Rows::keys ? list.end - 1 - i : list.begin + i);
#pragma unroll 1
          for (int first = block * kMaskBlock; first < (block + 1) * kMaskBlock;
               first += C::kStep) {
            const Match match = match_at(first);
            if (match != Match::none) visit(first, head, bitmap, match);
          }
        }
      }
      return;
    }
    // Neighbouring work tiles meet the same rows at the same time, and so find them in L2. Under a
    // causal mask all keys start with the last queries, and all queries with the first keys. In a
    // window each starts at a multiple of the number of its steps, and wraps around.
    const int lowest = (seen.begin - band.keys.begin) / C::kStep;
    const int highest = (seen.end - 1 - band.keys.begin) / C::kStep;
    const int count = highest - lowest + 1;
    int block = C::kSide == Rows::keys ? highest : lowest;
    if (C::kSide == Rows::keys && seen.end < band.keys.end) block -= highest % count;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int first = band.keys.begin + block * C::kStep;
      if (const Match match = match_at(first); match != Match::none) {
#pragma unroll 1
        for (int head = work.query_heads.begin; head < work.query_heads.end; ++head)
          visit(first, head, BlockMask::kFull, match);
      }
      if constexpr (C::kSide == Rows::keys) {
        block = block == lowest ? highest : block - 1;
      } else {
        ++block;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Step::Kind kind_of(const WorkTile& work, int first,
                                                              int bitmap, Match match) const {
    if (!p_.scoring.is_plain() || bitmap >= 0 || match != Match::all) return Step::general;
    const Range streamed{first, first + C::kStep};
    const Range owned =
        C::kSide == Rows::keys ? Range{work.first, work.first + C::kOwnedRows} : work.own;
    if (C::from_owner(work.band).covers(owned, streamed)) return Step::whole;
    // No query sees fewer keys than both the first and the last.
    const Range queries = C::kSide == Rows::keys ? streamed & work.band.queries : work.own;
    const int fewest =
        min(work.band.keys_of(queries.begin).size(), work.band.keys_of(queries.end - 1).size());
    const bool has_only_band = !p_.masks.blocks && !p_.masks.query_segments;
    return fewest > 1 && has_only_band ? Step::banded : Step::general;
  }

  // By one thread.
  __device__ __forceinline__ void write_step_info(const WorkTile& work, Step step,
                                                  C::StepInfo& info,
                                                  device::Mbarrier<>& full) const {
    info.step = step;
    if constexpr (C::kSide == Rows::keys) {
      const unsigned distance = step.first - p_.masks.origin(work.band.queries, C::kStep);
      const int block_index =
          step.head * p_.terms.row_blocks + work.first_terms + distance / C::kStep;
      info.step.block_index = block_index;
      const std::uint32_t barrier = full.expect_tx(2 * sizeof(info.lse));
      const std::int64_t offset = std::int64_t{block_index} * C::kStep;
      device::tma::load_bytes(info.lse, p_.terms.lse + offset, sizeof(info.lse), barrier);
      device::tma::load_bytes(info.delta, p_.terms.delta + offset, sizeof(info.lse), barrier);
    }
  }

  template <int kBlocks>
  __device__ __forceinline__ void load_streamed(device::SwizzledMatrix<C::kStep> (&blocks)[kBlocks],
                                                const CUtensorMap& map, const WorkTile& work,
                                                int first, int query_head,
                                                device::StageBarriers<>& barriers) {
    const int head = C::kSide == Rows::keys ? query_head : work.key_head;
    load<kBlocks>(blocks, first, C::from_owner(work.band).keys, barriers, [&](auto&& visit) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        visit(i, map, device::tma::Coordinates{{work.batch, first, head, i * kBlockColumns}});
    });
  }

  // Rows of other sequences may hold NaN, which a product with zero would keep. So this warp waits
  // for a matrix that has some, and clears them before it commits the stage.
  template <int kBlocks, int kRows, typename ForEachBox>
  __device__ __forceinline__ void load(device::SwizzledMatrix<kRows>* blocks, int first, Range kept,
                                       device::StageBarriers<>& barriers,
                                       ForEachBox&& for_each_box) {
    const bool clears = p_.masks.is_packed() && (first < kept.begin || first + kRows > kept.end);
    device::Mbarrier<>& next = clears ? landed_ : barriers.full;
    if (device::elect_one()) {
      const std::uint32_t barrier = next.expect_tx(kBlocks * sizeof(*blocks));
      for_each_box([&](int i, const CUtensorMap& map, device::tma::Coordinates at) {
        device::tma::load(&blocks[i], map, at, barrier);
      });
    }
    next.arrive();
    if (!clears) return;
    landed_.wait(landed_phase_);
    landed_phase_ = landed_phase_.next();
    constexpr int kRowLanes = kBlockColumns / kVectorWidth;
#pragma unroll 1
    for (int row = device::lane_index() / kRowLanes; row < kRows; row += kWarpSize / kRowLanes) {
      if (kept.contains(first + row)) continue;
      const int column = device::lane_index() % kRowLanes * kVectorWidth;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) *reinterpret_cast<uint4*>(blocks[i].at(row, column)) = {};
    }
    device::fence_async_proxy();
    barriers.full.arrive();
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  device::Mbarrier<>& landed_;
  device::Phase landed_phase_;
};

}  // namespace merganser::attention::dense_backward::sm90
