#pragma once

#include "attention/dense/hopper/forward/block.cuh"
#include "device/tma.cuh"

// The two warps that feed a block: one deals tasks and loads their queries, and one loads keys and
// values.
namespace merganser::attention::dense::hopper::forward {

namespace tma = device::tma;

template <Shape kShape>
class Dealer {
  using B = Block<kShape>;

 public:
  __device__ Dealer(const Parameters& parameters, B::Shared& shared, int rank)
      : p_(parameters), shared_(shared), rank_(rank) {}

  // By one thread. The second block of a pair only loads its queries.
  __device__ __forceinline__ void run() const {
    typename B::Tasks::Cursor outbox(shared_.tasks);
    typename B::Tasks::Cursor peer_outbox(shared_.tasks);
    typename B::Tasks::Cursor inbox(shared_.tasks);
    int turn = static_cast<int>(blockIdx.x >> p_.paired);
#pragma unroll 1
    for (device::Lap lap;; lap = lap.next()) {
      if (rank_ == 0) {
        Task task = first_task_from(turn);
        outbox.post(task);
        ++task.head;
        if (p_.paired) peer_outbox.post_to(1, task);
      }
      const Task& task = inbox.receive();
      load_queries(task, lap);
      if (task.steps == 0) return;
      if (rank_ != 0) continue;
      shared_.wanted.wait(lap);
      turn = claim();
    }
  }

 private:
  [[nodiscard]] __device__ int claim() const {
    return p_.claimed == nullptr ? p_.order.size() : p_.clusters + atomicAdd(p_.claimed, 1);
  }

  // Packed sequences leave some strips spare.
  [[nodiscard]] __device__ Task first_task_from(int turn) const {
    const Masks& masks = p_.problem.masks;
#pragma unroll 1
    for (; turn < p_.order.size(); turn = claim()) {
      const Order::Item item =
          kShape.general && masks.blocks ? p_.order.scheduled(masks, turn) : p_.order[turn];
      const Strip strip = masks.strip(Rows::queries, kShape.queries(), item.strip);
      if (!strip.own.empty()) return task_of(strip, item.head);
    }
    return {};
  }

  [[nodiscard]] __device__ Task task_of(const Strip& strip, int head) const {
    const Masks& masks = p_.problem.masks;
    const auto [batch, band] = masks.sequence(strip.sequence);
    Task task{.band = band,
              .own = strip.own,
              .batch = batch,
              .head = head,
              .walk = band.keys_of(strip.own),
              .unmasked = band.keys_of_all(strip.own)};
    // Rows that saw no key would keep their warp on the slow path.
    task.band.queries = {strip.first, strip.first + kShape.queries()};
    if (kShape.general && masks.blocks) {
      const Range list = masks.blocks.list(Rows::queries, batch, head, strip.first / kMaskBlock);
      task.walk = task.walk.empty()
                      ? Range{}
                      : Range{first_entry_from(list, task.walk.begin / kMaskBlock),
                              first_entry_from(list, ceil_div(task.walk.end, kMaskBlock))};
      task.steps = task.walk.size() * (kMaskBlock / kShape.keys);
    } else {
      task.steps = ceil_div(task.walk.size(), kShape.keys);
    }
    task.steps = max(task.steps, 1);
    return task;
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

  __device__ void load_queries(const Task& task, device::Lap lap) const {
    const auto corner = [&](int group, int box) {
      return tma::Corner{
          {task.batch, task.head, task.band.queries.begin + group * kGroupRows, box * kBoxColumns}};
    };
    const int boxes = task.steps > 0 ? B::Queries::kBoxes : 0;
    // A buffer that wgmma reads is free only just before it is needed again.
    if constexpr (!kShape.holds_queries) {
#pragma unroll 1
      for (int i = 0; i < kShape.groups * boxes; ++i)
        tma::prefetch_to_l2(p_.q, corner(i / B::Queries::kBoxes, i % B::Queries::kBoxes));
    }
#pragma unroll 1
    for (int group = 0; group < kShape.groups; ++group) {
      auto& [filled, emptied] = shared_.q_signals[group];
      emptied.wait(lap.previous());
      const std::uint32_t barrier = filled.arrive_expecting(boxes * sizeof(shared_.q[0][0]));
#pragma unroll 1
      for (int box = 0; box < boxes; ++box)
        tma::load(&shared_.q[group][box], p_.q, corner(group, box), barrier);
    }
  }

  const Parameters& p_;
  B::Shared& shared_;
  int rank_;
};

// Each step takes its own keys and the values of the step before, across tasks too. So that the
// consumers have no special case, the first values and the last keys are stages with nothing in
// them.
template <Shape kShape>
class Loader {
  using B = Block<kShape>;

 public:
  __device__ Loader(const Parameters& parameters, B::Shared& shared, int rank)
      : p_(parameters),
        shared_(shared),
        rank_(rank),
        keys_(shared.k_signals),
        values_(shared.v_signals) {}

  // By one thread.
  __device__ __forceinline__ void run() {
    typename B::Tasks::Cursor inbox(shared_.tasks);
    fill(values_, shared_.v, p_.v, {}, 0, false);
#pragma unroll 1
    for (const Task* task = &inbox.receive(); task->steps > 0; task = &inbox.receive()) {
      const int kv_head = task->head / p_.problem.group();
      const int asks_at = rank_ == 0 ? max(task->steps - kLeadSteps, 0) : -1;
#pragma unroll 1
      for (int index = 0; index < task->steps; ++index) {
        const Step step = step_of(*task, index);
        const tma::Corner corner = corner_of(*task, kv_head, step.first_key);
        fill_keys(step, corner, true);
        if (index == asks_at) shared_.wanted.signal();
        fill(values_, shared_.v, p_.v, corner, 1, true);
      }
    }
    fill_keys({}, {}, false);
  }

 private:
  static constexpr int kLeadSteps = 3;  // which cover dealing a task

  // Steps are aligned to the last key, so only the first keys' step can reach outside a sequence.
  [[nodiscard]] __device__ Step step_of(const Task& task, int index) const {
    if (task.walk.empty()) return {-kShape.keys, BlockMask::kFull};
    Step step{task.walk.end - (index + 1) * kShape.keys, BlockMask::kFull};
    if constexpr (kShape.general) {
      if (const BlockMask& mask = p_.problem.masks.blocks) {
        constexpr int kParts = kMaskBlock / kShape.keys;
        const BlockMask::Entry entry =
            mask.entry(Rows::queries, task.walk.end - 1 - index / kParts);
        step = {(entry.block + 1) * kMaskBlock - (index % kParts + 1) * kShape.keys,
                max(entry.bitmap, BlockMask::kFull)};
      }
      if (has_extras(p_.problem.scoring, p_.problem.masks)) return step;
    }
    if (step.bitmap == BlockMask::kFull && step.first_key >= task.unmasked.begin &&
        step.first_key + kShape.keys <= task.unmasked.end)
      step.bitmap = Step::kUnmasked;
    return step;
  }

  // Packed keys are described as a window that may start at any row. Shifted out of it, a box has
  // zeros for the rows of the sequence before, whose NaN would survive a weight of zero.
  [[nodiscard]] __device__ tma::Corner corner_of(const Task& task, int kv_head, int key) const {
    if (!p_.problem.masks.is_packed()) return {{task.batch, kv_head, key, 0}};
    const int window = max(key, task.band.keys.begin);
    return {{window, kv_head, key - window, 0}};
  }

  __device__ void fill_keys(Step step, tma::Corner corner, bool loads) {
    keys_->emptied.wait(keys_.lap().previous());
    shared_.steps[keys_.index()] = step;
    fill(keys_, shared_.k, p_.k, corner, 0, loads);
  }

  // The blocks of a pair take turns at the boxes, from the one that `parity` names.
  template <typename Cursor, typename Matrix, int kBoxes>
  __device__ void fill(Cursor& ring, Matrix (&stages)[B::kStages][kBoxes], const CUtensorMap& map,
                       tma::Corner corner, int parity, bool loads) const {
    ring->emptied.wait(ring.lap().previous());
    const std::uint32_t barrier = ring->filled.arrive_expecting(loads ? sizeof(stages[0]) : 0);
#pragma unroll
    for (int box = 0; loads && box < kBoxes; ++box, corner.index[3] += kBoxColumns) {
      if (!p_.paired) {
        tma::load(&stages[ring.index()][box], map, corner, barrier);
      } else if ((box + parity) % 2 == rank_) {
        tma::load_to_blocks(&stages[ring.index()][box], map, corner, barrier, 0b11);
      }
    }
    ring.advance();
  }

  const Parameters& p_;
  B::Shared& shared_;
  int rank_;
  B::Keys::Cursor keys_;
  B::Values::Cursor values_;
};

}  // namespace merganser::attention::dense::hopper::forward
