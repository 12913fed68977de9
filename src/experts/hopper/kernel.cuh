#pragma once

#include "device/cluster.cuh"
#include "device/mailbox.cuh"
#include "experts/hopper/gather.cuh"
#include "experts/spare_rows.cuh"
#include "gemm/epilogue/fused.cuh"
#include "gemm/hopper/main_loops.cuh"

// The dense kernel's ring, main loops and epilogue, under a dealer and loaders that know of groups.
// See docs/grouped-kernel.md.
namespace merganser::experts::hopper {

namespace dense = matmul::hopper;
using dense::kGroupWarps;
using matmul::Strip;

template <int kRows, int kColumns, typename Extra>
struct Block : dense::Block<kRows, kColumns, Extra> {
  using Dense = dense::Block<kRows, kColumns, Extra>;
  // The next task is dealt once the loader has a stage for this one. Each task takes a stage, so
  // no role can then be more than a ring of them behind.
  using Tasks = device::Mailbox<Task, Dense::kStages + 1>;

  struct Shared {
    Dense::Stage stages[Dense::kStages];
    matmul::Slot slots[Dense::kConsumerWarps][Dense::kSlots];
    Dense::Signals signals[Dense::kStages];
    Extra extras[Dense::kStages];
    Tasks tasks;
    device::Handover<> wanted;
  };
  static_assert(sizeof(Shared) <= Dense::kBytes);
};

template <typename Loop>
struct Parameters {
  Tiling tiling;
  Dealing dealing;
  int lead_steps;
  int columns;  // of the product, or of each half
  bool pairs_halves;
  Gather gather;
  dense::Boxes weights;  // b, with Cut::rows
  Loop loop;
  CUtensorMap maps[2];
  matmul::ForwardEpilogue epilogue;
  BlockScales scales;
  SpareRows spare_rows;
};

template <typename B, typename Loop>
class Roles {
  static constexpr bool kScaled = !std::is_empty_v<typename Loop::Extra>;
  static constexpr int kColumnBoxes = B::kColumns / kGroupRows;

 public:
  __device__ explicit Roles(const Parameters<Loop>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<typename B::Shared>()),
        seat_(p_.tiling, blockIdx.x & (p_.tiling.sharers() - 1)) {}

  [[nodiscard]] __device__ bool gathers() const {
    return kScaled || p_.gather.operand != Gathered::neither;
  }

  // By one warp.
  __device__ void set_up() const {
    shared_.tasks.init();
    const int stage = device::lane_index();
    if (stage == 0) shared_.wanted.init_for_threads(1);
    if (stage >= B::kStages) return;
    shared_.signals[stage].filled.init_for_threads(1 + (gathers() ? kGatherWarps * kWarpSize : 0));
    shared_.signals[stage].emptied.init_for_threads(B::kConsumerWarps * p_.tiling.sharers());
  }

  // By every warp.
  __device__ void wait_for_set_up() const {
    device::sync_roles();
    if (!paired()) return;
    device::cluster::arrive();
    device::cluster::wait();
  }

  // By one warp, which also waits for the set-up.
  __device__ __forceinline__ void deal() const {
    Dealer dealer(p_.dealing, static_cast<int>(blockIdx.x >> (paired() ? 1 : 0)));
    wait_for_set_up();
    if (seat_.sharer != 0) return;
    typename B::Tasks::Cursor tasks(shared_.tasks);
    const int rank = device::lane_index();
#pragma unroll 1
    for (device::Lap lap;; lap = lap.next()) {
      const Task task = dealer.task(rank % 2);
      if (rank == 0) tasks.post(task);
      if (rank == 1 && paired()) tasks.post_to(rank, task);
      if (task.group == Task::kNoMore) return;
      shared_.wanted.wait(lap);
      dealer.claim_next();
    }
  }

  // By one thread, with Cut::rows.
  __device__ __forceinline__ void load_rows() const {
    for_each_task([&](const Task& task, B::Cursor& ring) {
      const bool by_tma = p_.gather.operand == Gathered::neither;
      const Windows a(p_.maps[0], by_tma ? ceil_div(task.rows, kGroupRows) : 0,
                      task.sharing == Sharing::a, seat_.sharer);
      dense::Boxes boxes = p_.weights;
      boxes.shared = task.sharing == Sharing::b;
      dense::OperandWalk b(p_.maps[1], boxes, {.batch = {0, task.group}}, task.column, seat_);
      load_steps(task, ring, a.stage_bytes() + b.stage_bytes(),
                 [&](B::Stage& stage, int step, std::uint32_t barrier) {
                   b.load_next(stage.b, barrier);
                   a.load_rows(stage.a, task, step * boxes.depth, barrier);
                 });
    });
  }

  // Likewise with Cut::depth.
  __device__ __forceinline__ void load_depth() const {
    for_each_task([&](const Task& task, B::Cursor& ring) {
      const Windows a(p_.maps[0], p_.gather.operand == Gathered::a ? 0 : B::kGroups,
                      task.sharing == Sharing::a, seat_.sharer);
      const Windows b(p_.maps[1], p_.gather.operand == Gathered::b ? 0 : kColumnBoxes,
                      task.sharing == Sharing::b, seat_.sharer);
      load_steps(task, ring, a.stage_bytes() + b.stage_bytes(),
                 [&](B::Stage& stage, int step, std::uint32_t barrier) {
                   a.load_depth(stage.a, task, step, task.row, barrier);
                   b.load_depth(stage.b, task, step, task.column, barrier);
                 });
    });
  }

  // By each of the gathering warps, with Cut::rows.
  __device__ __forceinline__ void gather_rows(int warp) const {
    const int line = warp * kWarpSize + device::lane_index();
    for_each_task([&](const Task& task, B::Cursor& ring) {
      int rows[B::kGroups];
#pragma unroll
      for (int box = 0; box < B::kGroups; ++box) {
        const int row = box * kGroupRows + line;
        rows[box] = p_.gather.checked(p_.gather.request(task.row + row, row < task.rows));
      }
      gather_steps(task, ring, [&](int stage, int step) {
        if constexpr (kScaled) p_.scales.copy(shared_.extras[stage], line, rows, task, step);
        if (p_.gather.operand == Gathered::neither) return;
#pragma unroll
        for (int box = 0; box < B::kGroups; ++box) {
          if (box * kGroupRows >= task.rows) break;
          p_.gather.template copy<1>(shared_.stages[stage].a + box * kGroupRows, warp, rows[box],
                                     step * kStepBytes);
        }
      });
    });
  }

  // Likewise with Cut::depth, where each step has other rows.
  __device__ __forceinline__ void gather_depth(int warp) const {
    const int line = warp * kWarpSize + device::lane_index();
    for_each_task([&](const Task& task, B::Cursor& ring) {
      const auto request = [&](int step) {
        const int place = step * kGroupRows + line - task.lead;
        return p_.gather.request(task.first + place, place >= 0 && step < task.steps);
      };
      std::int64_t next = request(0);
      gather_steps(task, ring, [&](int stage, int step) {
        const int row = p_.gather.checked(next);
        next = request(step + 1);
        auto& [a, b] = shared_.stages[stage];
        if (p_.gather.operand == Gathered::a) {
          p_.gather.template copy<B::kGroups>(a, warp, row, 2 * task.row);
        } else {
          p_.gather.template copy<kColumnBoxes>(b, warp, row, 2 * task.column);
        }
      });
    });
  }

  __device__ __forceinline__ void consume(int warp) const {
    dense::Consumer<B> ring(shared_.signals, p_.tiling, seat_);
    typename B::Io io(shared_.slots[warp]);
    typename B::Tasks::Cursor tasks(shared_.tasks);
    if (warp == 0 && device::elect_one()) p_.epilogue.prefetch_maps();
    const int group = warp / kGroupWarps;
    Task task = tasks.receive();
#pragma unroll 1
    for (; device::uniform(task.group) != Task::kNoMore; task = tasks.receive()) {
      const int steps = device::uniform(task.steps);
      // A warpgroup without rows leaves the tensor cores to the other.
      if (device::uniform(task.rows <= group * kGroupRows || task.column >= p_.columns)) {
#pragma unroll 1
        for (int step = 0; step < max(steps, 1); ++step) {
          ring.take();
          __syncwarp();
          ring.release();
        }
        continue;
      }
      matmul::Sheet<B::kStrips> sheet;
      p_.loop.start(sheet.strips, shared_, ring, group, steps);

      const matmul::Place area = area_of(task, warp);
      sheet.cover(area, p_.pairs_halves ? p_.columns : 0);
      using Loaded = decltype(p_.epilogue.load_ahead(sheet));
      const Loaded loaded = area.rows > 0 ? p_.epilogue.load_ahead(sheet) : Loaded{};

      p_.loop.finish(sheet.strips, ring);
      if (steps == 0) [[unlikely]]
        clear(sheet.strips);
      if (area.rows > 0) p_.epilogue(sheet, io, loaded);
    }
    p_.spare_rows.clear(task.row, blockIdx.x * B::kConsumerWarps + warp,
                        gridDim.x * B::kConsumerWarps);
    // No block may leave while the other can still reach into it.
    if (paired()) {
      device::cluster::arrive();
      device::cluster::wait();
    }
    io.finish();
  }

 private:
  [[nodiscard]] __device__ bool paired() const { return p_.tiling.sharers() > 1; }

  [[nodiscard]] __device__ matmul::Place area_of(const Task& task, int warp) const {
    return {
        .batch = {0, task.group},
        .row = task.row + warp * Strip::kRows,
        .column = task.column,
        .rows = min(task.rows - warp * Strip::kRows, Strip::kRows),
        .columns = min(p_.columns - task.column, p_.pairs_halves ? B::kColumns / 2 : B::kColumns)};
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_task(Visit&& visit) const {
    typename B::Cursor ring(shared_.signals);
    typename B::Tasks::Cursor tasks(shared_.tasks);
#pragma unroll 1
    for (Task task = tasks.receive(); task.group != Task::kNoMore; task = tasks.receive())
      visit(task, ring);
  }

  // A task of no depth takes one stage with nothing in it, which spares the main loops a case.
  template <typename Fill>
  __device__ __forceinline__ static void for_each_free_stage(const Task& task, B::Cursor& ring,
                                                             Fill&& fill) {
    int step = 0;
#pragma unroll 1
    do {
      ring->emptied.wait(ring.lap().previous());
      fill(step, task.steps > 0);
      ring.advance();
    } while (++step < task.steps);
  }

  template <typename Load>
  __device__ __forceinline__ void load_steps(const Task& task, B::Cursor& ring, int bytes,
                                             Load&& load) const {
    const int asks_at = seat_.sharer == 0 ? max(task.steps - p_.lead_steps, 0) : -1;
    for_each_free_stage(task, ring, [&](int step, bool loads) {
      const std::uint32_t barrier = ring->filled.arrive_expecting(loads ? bytes : 0);
      if (loads) load(shared_.stages[ring.index()], step, barrier);
      if (step == asks_at) shared_.wanted.signal();
    });
  }

  template <typename Copy>
  __device__ __forceinline__ static void gather_steps(const Task& task, B::Cursor& ring,
                                                      Copy&& copy) {
    for_each_free_stage(task, ring, [&](int step, bool loads) {
      if (loads) copy(ring.index(), step);
      ring->filled.arrive_after_copies();
    });
  }

  const Parameters<Loop>& p_;
  B::Shared& shared_;
  dense::Seat seat_;
};

template <typename B, typename Loop>
__global__ void __launch_bounds__(B::kThreads, 1)
    grouped_hopper_kernel(const __grid_constant__ Parameters<Loop> parameters) {
  constexpr int kLoaderWarp = 0;
  constexpr int kDealerWarp = 1;
  constexpr int kFirstGatherWarp = 2;
  // With one consumer warpgroup, every thread has the most registers already.
  constexpr bool kTrades = B::kGroups > 1;
  constexpr int kAtLaunch = 168;
  const Roles<B, Loop> roles(parameters);
  const int warp = device::warp_index();
  if (warp >= kGroupWarps) {
    if (warp == kGroupWarps) roles.set_up();
    roles.wait_for_set_up();
    if constexpr (kTrades) device::wgmma::set_register_limit<232, kAtLaunch>();
    roles.consume(warp - kGroupWarps);
    return;
  }
  if constexpr (kTrades) device::wgmma::set_register_limit<40, kAtLaunch>();
  if (warp == kDealerWarp) return roles.deal();
  const bool cuts_depth = std::is_same_v<Loop, dense::Loop16Bit> && parameters.dealing.cuts_depth;
  if (warp == kLoaderWarp && device::lane_index() < 2)
    device::tma::prefetch_map(parameters.maps[device::lane_index()]);
  roles.wait_for_set_up();
  if (warp == kLoaderWarp) {
    if (device::elect_one()) cuts_depth ? roles.load_depth() : roles.load_rows();
  } else if (roles.gathers()) {
    cuts_depth ? roles.gather_depth(warp - kFirstGatherWarp)
               : roles.gather_rows(warp - kFirstGatherWarp);
    device::async_copy::wait_all();
  }
}

}  // namespace merganser::experts::hopper
