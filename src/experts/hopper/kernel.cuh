#pragma once

#include "device/cluster.cuh"
#include "device/wgmma.cuh"
#include "experts/hopper/dealer.cuh"
#include "experts/hopper/gather.cuh"
#include "experts/spare_rows.cuh"

// The roles of a block. `B` is a FixedTile or a FittedTile, which has the shared memory and makes
// and writes the sums. See docs/grouped-kernel.md.
namespace merganser::experts::hopper {

namespace dense = matmul::hopper;
using dense::kGroupWarps;

template <typename B>
struct Parameters {
  Tiling tiling;
  Dealing dealing;
  Gather gather;
  dense::Boxes weights;  // b, with Cut::rows
  CUtensorMap maps[2];
  B::Options options;
  BlockScales scales;
  SpareRows spare_rows;
};

template <typename B>
class Roles {
  using Tasks = hopper::Tasks<B::kStages>;
  using Windows = hopper::Windows<B::kBoxRows>;
  static constexpr int kLeadSteps = 4;  // which cover dealing a task
  static constexpr int kRowBoxes = ceil_div(B::kRows, kGroupRows);
  static constexpr int kColumnBoxes = B::kColumns / kGroupRows;

 public:
  __device__ explicit Roles(const Parameters<B>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<typename B::Shared>()),
        seat_(p_.tiling, blockIdx.x & (p_.tiling.sharers() - 1)) {}

  [[nodiscard]] __device__ bool gathers() const {
    return B::kScaled || p_.gather.operand != Gathered::neither;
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
    typename Tasks::Cursor tasks(shared_.tasks);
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

  // By one thread.
  __device__ __forceinline__ void load() const {
    if constexpr (B::kMayCutDepth) {
      if (p_.dealing.cuts_depth) return load_depth();
    }
    load_rows();
  }

  // By each of the gathering warps.
  __device__ __forceinline__ void gather(int warp) const {
    if constexpr (B::kMayCutDepth) {
      if (p_.dealing.cuts_depth) return gather_depth(warp);
    }
    gather_rows(warp);
  }

  __device__ __forceinline__ void consume(int warp) const {
    dense::Consumer<B> ring(shared_.signals, p_.tiling, seat_);
    typename B::Multiplier multiplier(p_.options, shared_, warp);
    typename Tasks::Cursor tasks(shared_.tasks);
    Task task = tasks.receive();
#pragma unroll 1
    for (; device::uniform(task.group) != Task::kNoMore; task = tasks.receive()) {
      const int steps = device::uniform(task.steps);
      if (device::uniform(multiplier.takes_part(task))) {
        multiplier.run(task, steps, ring);
        continue;
      }
#pragma unroll 1
      for (int step = 0; step < max(steps, 1); ++step) {
        ring.take();
        __syncwarp();
        ring.release();
      }
    }
    p_.spare_rows.fill(task.row, blockIdx.x * B::kConsumerWarps + warp,
                       gridDim.x * B::kConsumerWarps);
    // No block may leave while the other can still reach into it.
    if (paired()) {
      device::cluster::arrive();
      device::cluster::wait();
    }
    multiplier.finish();
  }

 private:
  [[nodiscard]] __device__ bool paired() const { return p_.tiling.sharers() > 1; }

  __device__ __forceinline__ void load_rows() const {
    for_each_task([&](const Task& task, B::Cursor& ring) {
      const bool by_tma = p_.gather.operand == Gathered::neither;
      const Windows a(p_.maps[0], by_tma ? ceil_div(task.rows, B::kBoxRows) : 0,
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

  __device__ __forceinline__ void load_depth() const {
    for_each_task([&](const Task& task, B::Cursor& ring) {
      const Windows a(p_.maps[0], p_.gather.operand == Gathered::a ? 0 : kRowBoxes,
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

  __device__ __forceinline__ void gather_rows(int warp) const {
    const int line = warp * kWarpSize + device::lane_index();
    for_each_task([&](const Task& task, B::Cursor& ring) {
      int rows[kRowBoxes];
#pragma unroll
      for (int box = 0; box < kRowBoxes; ++box) {
        const int row = box * kGroupRows + line;
        rows[box] = p_.gather.checked(p_.gather.request(task.row + row, row < task.rows));
      }
      gather_steps(task, ring, [&](int stage, int step) {
        if constexpr (B::kScaled) p_.scales.copy(shared_.extras[stage], line, rows, task, step);
        if (p_.gather.operand == Gathered::neither) return;
#pragma unroll
        for (int box = 0; box < kRowBoxes; ++box) {
          if (box * kGroupRows + warp * kWarpSize >= task.rows) break;
          p_.gather.template copy<1>(shared_.stages[stage].a + box * kGroupRows, warp, rows[box],
                                     step * kStepBytes);
        }
      });
    });
  }

  // Each step has other rows.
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
          p_.gather.template copy<kRowBoxes>(a, warp, row, 2 * task.row);
        } else {
          p_.gather.template copy<kColumnBoxes>(b, warp, row, 2 * task.column);
        }
      });
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_task(Visit&& visit) const {
    typename B::Cursor ring(shared_.signals);
    typename Tasks::Cursor tasks(shared_.tasks);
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
    const int asks_at = seat_.sharer == 0 ? max(task.steps - kLeadSteps, 0) : -1;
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

  const Parameters<B>& p_;
  B::Shared& shared_;
  dense::Seat seat_;
};

template <typename B>
__global__ void __launch_bounds__(B::kThreads, 1)
    grouped_hopper_kernel(const __grid_constant__ Parameters<B> parameters) {
  constexpr int kLoaderWarp = 0;
  constexpr int kDealerWarp = 1;
  constexpr int kFirstGatherWarp = 2;
  // With one consumer warpgroup, every thread has the most registers already.
  constexpr bool kTrades = B::kGroups > 1;
  constexpr int kAtLaunch = 168;
  const Roles<B> roles(parameters);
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
  if (warp == kLoaderWarp && device::lane_index() < 2)
    device::tma::prefetch_map(parameters.maps[device::lane_index()]);
  roles.wait_for_set_up();
  if (warp == kLoaderWarp) {
    if (device::elect_one()) roles.load();
  } else if (roles.gathers()) {
    roles.gather(warp - kFirstGatherWarp);
    device::async_copy::wait_all();
  }
}

}  // namespace merganser::experts::hopper
