#pragma once

#include "attention/dense/sm90/config.cuh"
#include "device/sm90/tma.cuh"

// The two producer warps: one schedules work tiles and loads Q, and one loads K and V.
namespace merganser::attention::dense::sm90 {

namespace tma = device::tma;

template <Shape kShape>
class SchedulerWarp {
  using C = Config<kShape>;

 public:
  __device__ SchedulerWarp(const Parameters& parameters, C::SharedStorage& shared, int rank)
      : p_(parameters), shared_(shared), rank_(rank) {}

  // By one thread. The second block of a pair only loads its queries.
  __device__ __forceinline__ void run() const {
    typename C::WorkQueue::Cursor writer(shared_.work_queue);
    typename C::WorkQueue::Cursor peer_writer(shared_.work_queue);
    typename C::WorkQueue::Cursor reader(shared_.work_queue);
    int ticket = static_cast<int>(blockIdx.x >> p_.paired);
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      if (rank_ == 0) {
        WorkTile work = next_work_tile(ticket);
        writer.push(work);
        ++work.head;
        if (p_.paired) peer_writer.push_remote(1, work);
      }
      const WorkTile& work = reader.pop();
      load_queries(work, phase);
      if (work.steps == 0) return;
      if (rank_ != 0) continue;
      shared_.wants_work.wait(phase);
      ticket = claim();
    }
  }

 private:
  [[nodiscard]] __device__ int claim() const {
    return p_.tile_counter == nullptr ? p_.scheduler.size()
                                      : p_.clusters + atomicAdd(p_.tile_counter, 1);
  }

  // Packed sequences leave some row blocks spare.
  [[nodiscard]] __device__ WorkTile next_work_tile(int ticket) const {
    const Masks& masks = p_.problem.masks;
#pragma unroll 1
    for (; ticket < p_.scheduler.size(); ticket = claim()) {
      const TileScheduler::TileIndex tile = kShape.general && masks.blocks
                                                ? p_.scheduler.scheduled(masks, ticket)
                                                : p_.scheduler[ticket];
      const RowBlock row_block = masks.row_block(Rows::queries, kShape.queries(), tile.row_block);
      if (!row_block.own.empty()) return work_tile_of(row_block, tile.head);
    }
    return {};
  }

  [[nodiscard]] __device__ WorkTile work_tile_of(const RowBlock& row_block, int head) const {
    const Masks& masks = p_.problem.masks;
    const auto [batch, band] = masks.sequence(row_block.sequence);
    WorkTile work{.band = band,
                  .own = row_block.own,
                  .batch = batch,
                  .head = head,
                  .kv_range = band.keys_of(row_block.own),
                  .unmasked = band.keys_of_all(row_block.own)};
    // Rows that saw no key would keep their warp on the slow path.
    work.band.queries = {row_block.first, row_block.first + kShape.queries()};
    if (kShape.general && masks.blocks) {
      const Range list =
          masks.blocks.list(Rows::queries, batch, head, row_block.first / kMaskBlock);
      work.kv_range = work.kv_range.empty()
                          ? Range{}
                          : Range{first_entry_from(list, work.kv_range.begin / kMaskBlock),
                                  first_entry_from(list, ceil_div(work.kv_range.end, kMaskBlock))};
      work.steps = work.kv_range.size() * (kMaskBlock / kShape.keys);
    } else {
      work.steps = ceil_div(work.kv_range.size(), kShape.keys);
    }
    work.steps = max(work.steps, 1);
    return work;
  }

  [[nodiscard]] __device__ int first_entry_from(Range list, int block) const {
    const BlockMask& mask = p_.problem.masks.blocks;
    if (block == 0) return list.begin;
    if (block >= mask.key_blocks) return list.end;
    while (!list.empty()) {
      const int middle = list.begin + list.size() / 2;
      if (mask.entry(Rows::queries, middle).block < block) {
        list.begin = middle + 1;
      } else {
        list.end = middle;
      }
    }
    return list.begin;
  }

  __device__ void load_queries(const WorkTile& work, device::Phase phase) const {
    const auto corner = [&](int warpgroup, int box) {
      return tma::Coordinates{{work.batch, work.head,
                               work.band.queries.begin + warpgroup * kWarpgroupRows,
                               box * kBoxColumns}};
    };
    const int boxes = work.steps > 0 ? C::kQueryBoxes : 0;
    // A buffer that wgmma reads is free only just before it is needed again.
    if constexpr (!kShape.q_in_registers) {
#pragma unroll 1
      for (int i = 0; i < kShape.warpgroups * boxes; ++i)
        tma::prefetch_to_l2(p_.q, corner(i / C::kQueryBoxes, i % C::kQueryBoxes));
    }
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < kShape.warpgroups; ++warpgroup) {
      auto& [full, empty] = shared_.q_pipeline[warpgroup];
      empty.wait(phase.previous());
      const std::uint32_t barrier = full.arrive_expect_tx(boxes * sizeof(shared_.q[0][0]));
#pragma unroll 1
      for (int box = 0; box < boxes; ++box)
        tma::load(&shared_.q[warpgroup][box], p_.q, corner(warpgroup, box), barrier);
    }
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int rank_;
};

// Step i consumes K of block i and V of block i - 1, across work tiles too. So that the consumers
// have no special case, the first V and the last K are stages with nothing in them.
template <Shape kShape>
class KvProducer {
  using C = Config<kShape>;

 public:
  __device__ KvProducer(const Parameters& parameters, C::SharedStorage& shared, int rank)
      : p_(parameters),
        shared_(shared),
        rank_(rank),
        k_state_(shared.k_pipeline),
        v_state_(shared.v_pipeline) {}

  // By one thread.
  __device__ __forceinline__ void run() {
    typename C::WorkQueue::Cursor reader(shared_.work_queue);
    load_stage(v_state_, shared_.v, p_.v, {}, 0, false);
#pragma unroll 1
    for (const WorkTile* work = &reader.pop(); work->steps > 0; work = &reader.pop()) {
      const int kv_head = work->head / p_.problem.group();
      const int asks_at = rank_ == 0 ? max(work->steps - kLeadSteps, 0) : -1;
#pragma unroll 1
      for (int index = 0; index < work->steps; ++index) {
        const Step step = step_of(*work, index);
        const tma::Coordinates corner = corner_of(*work, kv_head, step.first_key);
        load_keys(step, corner, true);
        if (index == asks_at) shared_.wants_work.arrive();
        load_stage(v_state_, shared_.v, p_.v, corner, 1, true);
      }
    }
    load_keys({}, {}, false);
  }

 private:
  static constexpr int kLeadSteps = 3;  // which hide the scheduler's latency

  // Steps are aligned to the last key, so only the first keys' step can reach outside a sequence.
  [[nodiscard]] __device__ Step step_of(const WorkTile& work, int index) const {
    if (work.kv_range.empty()) return {-kShape.keys, BlockMask::kFull};
    Step step{work.kv_range.end - (index + 1) * kShape.keys, BlockMask::kFull};
    if constexpr (kShape.general) {
      if (const BlockMask& mask = p_.problem.masks.blocks) {
        constexpr int kParts = kMaskBlock / kShape.keys;
        const BlockMask::Entry entry =
            mask.entry(Rows::queries, work.kv_range.end - 1 - index / kParts);
        step = {(entry.block + 1) * kMaskBlock - (index % kParts + 1) * kShape.keys,
                max(entry.bitmap, BlockMask::kFull)};
      }
      if (has_extras(p_.problem.scoring, p_.problem.masks)) return step;
    }
    if (step.bitmap == BlockMask::kFull && step.first_key >= work.unmasked.begin &&
        step.first_key + kShape.keys <= work.unmasked.end)
      step.bitmap = Step::kUnmasked;
    return step;
  }

  // Packed keys are described as a window that may start at any row. Shifted out of it, a box has
  // zeros for the rows of the sequence before, whose NaN would survive a prob of zero.
  [[nodiscard]] __device__ tma::Coordinates corner_of(const WorkTile& work, int kv_head,
                                                      int key) const {
    if (!p_.problem.masks.is_packed()) return {{work.batch, kv_head, key, 0}};
    const int window = max(key, work.band.keys.begin);
    return {{window, kv_head, key - window, 0}};
  }

  __device__ void load_keys(Step step, tma::Coordinates corner, bool loads) {
    k_state_.producer_acquire();
    shared_.steps[k_state_.index()] = step;
    load_stage(k_state_, shared_.k, p_.k, corner, 0, loads);
  }

  // The blocks of a cluster multicast alternate boxes, from the one that `parity` names.
  template <typename State, typename Matrix, int kBoxes>
  __device__ void load_stage(State& state, Matrix (&stages)[C::kStages][kBoxes],
                             const CUtensorMap& map, tma::Coordinates corner, int parity,
                             bool loads) const {
    state.producer_acquire();
    const std::uint32_t barrier = state.producer_commit(loads ? sizeof(stages[0]) : 0);
#pragma unroll
    for (int box = 0; loads && box < kBoxes; ++box, corner.index[3] += kBoxColumns) {
      if (!p_.paired) {
        tma::load(&stages[state.index()][box], map, corner, barrier);
      } else if ((box + parity) % 2 == rank_) {
        tma::load_multicast(&stages[state.index()][box], map, corner, barrier, 0b11);
      }
    }
    state.advance();
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int rank_;
  C::Pipeline::State k_state_;
  C::Pipeline::State v_state_;
};

}  // namespace merganser::attention::dense::sm90
