#pragma once

#include "gemm/hopper/main_loops.cuh"
#include "gemm/hopper/operand.cuh"
#include "gemm/hopper/split.cuh"

// The persistent kernel, made of a scheduler, a main loop and an epilogue. See docs/gemm-kernel.md.
namespace merganser::matmul::hopper {

template <typename Scheduler, typename Loop, typename Epilogue>
struct Parameters {
  OperandLoader a;
  OperandLoader b;
  Epilogue epilogue;
  Scheduler scheduler;
  Loop loop;
  Tiling tiling;
  int columns;  // of the product, or of each half
  bool pairs_halves;
};

template <typename Epilogue>
concept Unrolled = Epilogue::kUnrolled;

template <typename B, typename Scheduler, typename Loop, typename Epilogue>
class Roles {
 public:
  using Shared = B::template Shared<typename Loop::Extra>;

  __device__ explicit Roles(const Parameters<Scheduler, Loop, Epilogue>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<Shared>()),
        seat_(p_.tiling, device::cluster::rank()) {}

  // By the whole block.
  __device__ void set_up() const {
    if (threadIdx.x < B::kStages) {
      auto& [filled, emptied] = shared_.signals[threadIdx.x];
      filled.init_for_threads(p_.loop.has_extras() ? 1 + kWarpSize : 1);
      emptied.init_for_threads(B::kConsumerWarps * p_.tiling.sharers());
    } else if (threadIdx.x == kWarpSize) {
      p_.a.prefetch_map();
      p_.b.prefetch_map();
    }
    __syncthreads();
    if (p_.tiling.sharers() == 1) return;
    device::cluster::arrive();
    device::cluster::wait();
  }

  // By one thread.
  __device__ void load_operands() const {
    const int bytes = p_.a.stage_bytes() + p_.b.stage_bytes();
    for_each_free_stage([&](const Work& work, int step, int stage) {
      const std::uint32_t barrier = shared_.signals[stage].filled.arrive_expecting(bytes);
      p_.b.load(shared_.stages[stage].b, work.batch, work.column, step, seat_, barrier);
      p_.a.load(shared_.stages[stage].a, work.batch, work.row, step, seat_, barrier);
    });
  }

  // By one warp.
  __device__ void load_extras() const {
    if constexpr (!std::is_empty_v<typename Loop::Extra>) {
      for_each_free_stage([&](const Work& work, int step, int stage) {
        p_.loop.template load_extra<B>(shared_.extras[stage], work, step);
        shared_.signals[stage].filled.arrive_after_copies();
      });
      device::async_copy::wait_all();
    }
  }

  __device__ void consume(int warp) const {
    Consumer<B> ring(shared_.signals, p_.tiling, seat_);
    typename B::Io io(shared_.slots[warp]);
    for_each_work([&](const Work& work) {
      const int row = work.row + warp * Strip::kRows;
      const Place area{
          .batch = {work.batch[0], work.batch[1]},
          .row = row,
          .column = work.column,
          .rows = min(work.row_end - row, Strip::kRows),
          .columns = min(p_.columns - work.column, halves() ? B::kColumns / 2 : B::kColumns)};
      if (area.rows > 0) prefetch(area);
      Strip sums[B::kStrips];
      p_.loop.multiply(sums, shared_, ring, warp / kGroupWarps, work.steps);
      finish(sums, area, warp, io);
    });
    // No block may leave while another can still reach into it.
    if (p_.tiling.cluster_blocks() > 1) {
      device::cluster::arrive();
      device::cluster::wait();
    }
    io.finish();
  }

 private:
  [[nodiscard]] __device__ bool halves() const {
    return !Unrolled<Epilogue> && B::kStrips % 4 == 0 && p_.pairs_halves;
  }

  template <typename Visit>
  __device__ void for_each_work(Visit&& visit) const {
#pragma unroll 1
    for (unsigned turn = device::cluster::index(); turn < p_.scheduler.turns();
         turn += device::cluster::count())
      visit(p_.scheduler.work(turn, seat_));
  }

  template <typename Fill>
  __device__ void for_each_free_stage(Fill&& fill) const {
    typename B::Cursor cursor(shared_.signals);
    for_each_work([&](const Work& work) {
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
        cursor->emptied.wait(cursor.lap().previous());
        fill(work, step, cursor.index());
        cursor.advance();
      }
    });
  }

  __device__ void prefetch(Place area) const {
#pragma unroll 1
    for (int half = 0; half < (halves() ? 2 : 1); ++half, area.column += p_.columns)
      prefetch_for(p_.epilogue, area);
  }

  // Hands the warp's sums to the epilogue, a patch at a time.
  __device__ void finish(const Strip (&sums)[B::kStrips], const Place& area, int warp,
                         B::Io& io) const {
    const SplitSums<B> split(shared_.stages, warp, p_.tiling, seat_);
    const bool is_split = p_.tiling.splits > 1;
    if (is_split) split.publish(sums, area.rows > 0);
    if (area.rows <= 0) return;

    constexpr int kPatches = ceil_div(B::kStrips, 2);
    const int end = area.column + area.columns;
#pragma unroll(Unrolled<Epilogue> ? kPatches : 1)
    for (int i = 0; i < kPatches; ++i) {
      const int first = halves() ? i : 2 * i;
      const int second = halves() ? i + kPatches : min(first + 1, B::kStrips - 1);
      const int column = area.column + first * Strip::kColumns;
      if (column >= end) break;
      Patch patch;
      patch.places[0] = area.at_column(column, end);
      patch.places[1] = halves() ? area.at_column(column + p_.columns, end + p_.columns)
                                 : area.at_column(column + Strip::kColumns, end);
      if (is_split) {
        if (!split.owns(i)) continue;
        split.total(patch.strips, {first, second});
      } else {
        patch.strips[0] = pick(sums, first);
        patch.strips[1] = pick(sums, second);
      }
      p_.epilogue(patch, io);
    }
  }

  const Parameters<Scheduler, Loop, Epilogue>& p_;
  Shared& shared_;
  Seat seat_;
};

template <typename B, typename Scheduler, typename Loop, typename Epilogue>
__global__ void __launch_bounds__(B::kThreads, 1)
    gemm_hopper_kernel(const __grid_constant__ Parameters<Scheduler, Loop, Epilogue> parameters) {
  // Three warpgroups start with 168 registers each, and the loaders give theirs to the others.
  constexpr bool kTrades = B::kConsumerWarps > kGroupWarps;
  constexpr int kAtLaunch = 168;
  const Roles<B, Scheduler, Loop, Epilogue> roles(parameters);
  roles.set_up();
  const int warp = device::warp_index();
  if (warp < kGroupWarps) {
    if constexpr (kTrades) wgmma::set_register_limit<40, kAtLaunch>();
    if (warp == 0 && device::elect_one()) roles.load_operands();
    if (warp == 1 && parameters.loop.has_extras()) roles.load_extras();
  } else {
    if constexpr (kTrades) wgmma::set_register_limit<232, kAtLaunch>();
    roles.consume(warp - kGroupWarps);
  }
}

}  // namespace merganser::matmul::hopper
