#pragma once

#include "gemm/hopper/main_loops.cuh"
#include "gemm/hopper/operand.cuh"
#include "gemm/hopper/split.cuh"

// The persistent kernel, made of a scheduler, a main loop and an epilogue. See docs/gemm-kernel.md.
namespace merganser::matmul::hopper {

namespace cluster = device::cluster;

template <typename Scheduler, typename Loop, typename Epilogue>
struct Parameters {
  Tiling tiling;
  Divisor cluster_blocks;
  unsigned clusters;
  int columns;  // of the product, or of each half
  bool pairs_halves;
  Scheduler scheduler;
  Boxes boxes[2];  // of a and b
  Loop loop;
  CUtensorMap maps[2];
  Epilogue epilogue;
};

template <typename B, typename Scheduler, typename Loop, typename Epilogue>
class Roles {
 public:
  static constexpr int kOperandWarps = 2;

  __device__ explicit Roles(const Parameters<Scheduler, Loop, Epilogue>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<typename B::Shared>()),
        first_turn_(p_.cluster_blocks.quotient(blockIdx.x)),
        seat_(p_.tiling, p_.cluster_blocks.remainder(blockIdx.x)) {}

  // Pinned, or the compiler would leave the work until after wait_for_set_up.
  [[nodiscard]] __device__ Work first_work() const {
    Work work = p_.scheduler.work(first_turn_, seat_);
    asm volatile("" : "+r"(work.row), "+r"(work.column), "+r"(work.first_step), "+r"(work.steps));
    return work;
  }

  // By one warp.
  __device__ void set_up() const {
    const int stage = device::lane_index();
    if (stage >= B::kStages) return;
    auto& [filled, emptied] = shared_.signals[stage];
    filled.init_for_threads(kOperandWarps + (p_.loop.has_extras() ? kWarpSize : 0));
    emptied.init_for_threads(B::kConsumerWarps * p_.tiling.sharers());
    if constexpr (kKeepsExtras) {
      if (!p_.loop.has_extras()) Loop::set_up(shared_.extras[stage]);
    }
  }

  // By every warp, from within its role: a kernel's code starts out in no cache, and the roles then
  // wait for theirs side by side.
  __device__ void wait_for_set_up() const {
    device::sync_roles();
    if (p_.tiling.sharers() == 1) return;
    cluster::arrive();
    cluster::wait();
  }

  // By one thread for each operand.
  __device__ __forceinline__ void load_operand(int which, const Work& first) const {
    for_each_free_stage(
        first,
        [&](const Work& work) {
          return OperandWalk(p_.maps[which], p_.boxes[which], work,
                             which == 0 ? work.row : work.column, seat_);
        },
        [&](OperandWalk& source, int stage, bool loads) {
          auto& [a, b] = shared_.stages[stage];
          const std::uint32_t barrier =
              shared_.signals[stage].filled.arrive_expecting(loads ? source.stage_bytes() : 0);
          if (loads) source.load_next(which == 0 ? &a[0] : &b[0], barrier);
        });
  }

  // By one warp.
  __device__ __forceinline__ void load_extras(const Work& first) const {
    if constexpr (kKeepsExtras) {
      for_each_free_stage(
          first, [&](const Work& work) { return p_.loop.template start_extras<B>(work); },
          [&](auto& source, int stage, bool loads) {
            if (loads) source.load_next(shared_.extras[stage]);
            shared_.signals[stage].filled.arrive_after_copies();
          });
      device::async_copy::wait_all();
    }
  }

  __device__ __forceinline__ void consume(int warp) const {
    Consumer<B> ring(shared_.signals, p_.tiling, seat_);
    typename B::Io io(shared_.slots[warp]);
    if constexpr (requires { p_.epilogue.prefetch_maps(); }) {
      if (warp == 0 && device::elect_one()) p_.epilogue.prefetch_maps();
    }
    const SplitSums<B> split(shared_.stages, warp, p_.tiling, seat_);
    const bool is_split = p_.tiling.splits > 1;
#pragma unroll 1
    for (unsigned turn = first_turn_; turn < p_.scheduler.turns(); turn += p_.clusters) {
      if (prefetches(p_.epilogue)) [[unlikely]]
        prefetch(area_of(turn, warp, split));
      const int steps = p_.scheduler.steps(turn, seat_);
      Sums sheet;
      p_.loop.start(sheet.strips, shared_, ring, warp / kGroupWarps, steps);

      // The last products are still running, so this costs nothing here.
      device::pin(turn);
      const Place area = area_of(turn, warp, split);
      const bool writes = area.rows > 0 && area.columns > 0;
      sheet.cover(area, gap());
      const auto loaded = load_ahead(sheet, writes);

      p_.loop.finish(sheet.strips, ring);
      if (is_split || steps == 0) [[unlikely]] {
        if (steps == 0) clear(sheet.strips);
        if (is_split) split.total(sheet.strips, area, halves());
      }
      if (!writes) continue;
      if constexpr (TakesSheets<Epilogue>) {
        p_.epilogue(sheet, io, loaded);
      } else {
        finish_by_patches(sheet, area, io);
      }
    }
    // No block may leave while another can still reach into it.
    if (p_.tiling.cluster_blocks() > 1) {
      if (!is_split) cluster::arrive();
      cluster::wait();
    }
    io.finish();
  }

 private:
  static constexpr bool kKeepsExtras = !std::is_empty_v<typename Loop::Extra>;
  using Sums = Sheet<B::kStrips>;

  [[nodiscard]] __device__ bool halves() const {
    return B::kColumns % (2 * Strip::kColumns) == 0 && p_.pairs_halves;
  }
  [[nodiscard]] __device__ int gap() const { return halves() ? p_.columns : 0; }

  // Calls fill(source, stage, loads) for each step, with the source that start(work) gave. A tile
  // of no depth takes one stage with nothing in it, which spares the main loops a case.
  template <typename Start, typename Fill>
  __device__ __forceinline__ void for_each_free_stage(Work work, Start&& start, Fill&& fill) const {
    typename B::Cursor cursor(shared_.signals);
#pragma unroll 1
    for (unsigned turn = first_turn_; turn < p_.scheduler.turns();) {
      auto source = start(work);
      int steps = work.steps;
#pragma unroll 1
      do {
        cursor->emptied.wait(cursor.lap().previous());
        fill(source, cursor.index(), steps > 0);
        cursor.advance();
      } while (--steps > 0);
      turn += p_.clusters;
      work = p_.scheduler.work(turn, seat_);
    }
  }

  // What a consumer warp finishes of a tile; with halves, in the first.
  [[nodiscard]] __device__ Place area_of(unsigned turn, int warp, const SplitSums<B>& split) const {
    const Work work = p_.scheduler.work(turn, seat_);
    const int row = work.row + warp * Strip::kRows;
    Place area{.batch = {work.batch[0], work.batch[1]},
               .row = row,
               .column = work.column,
               .rows = min(work.row_end - row, Strip::kRows),
               .columns = min(p_.columns - work.column, halves() ? B::kColumns / 2 : B::kColumns)};
    if (p_.tiling.splits > 1) split.narrow(area, halves());
    return area;
  }

  __device__ void prefetch(Place area) const {
    if (area.rows <= 0 || area.columns <= 0) return;
#pragma unroll 1
    for (int half = 0; half < (halves() ? 2 : 1); ++half, area.column += p_.columns)
      prefetch_for(p_.epilogue, area);
  }

  __device__ auto load_ahead(const Sums& sheet, bool wanted) const {
    if constexpr (TakesSheets<Epilogue>) {
      return wanted ? p_.epilogue.load_ahead(sheet) : decltype(p_.epilogue.load_ahead(sheet)){};
    } else {
      return nullptr;
    }
  }

  __device__ __forceinline__ void finish_by_patches(const Sums& sheet, const Place& area,
                                                    B::Io& io) const {
    const int step = halves() ? 1 : 2;
#pragma unroll 1
    for (int first = 0; first * Strip::kColumns < area.columns; first += step) {
      Place rest = area;
      rest.column += first * Strip::kColumns;
      rest.columns = min(area.columns - first * Strip::kColumns, step * Strip::kColumns);
      Patch patch{.strips = {pick(sheet.strips, first),
                             pick(sheet.strips, first + (halves() ? B::kStrips / 2 : 1))}};
      patch.cover(rest, gap());
      p_.epilogue(patch, io);
    }
  }

  const Parameters<Scheduler, Loop, Epilogue>& p_;
  B::Shared& shared_;
  unsigned first_turn_;
  Seat seat_;
};

template <typename B, typename Scheduler, typename Loop, typename Epilogue>
__global__ void __launch_bounds__(B::kThreads, 1)
    gemm_hopper_kernel(const __grid_constant__ Parameters<Scheduler, Loop, Epilogue> parameters) {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  __trap();  // A user's file may be compiled for other cards too.
#else
  // The loaders give most of their registers to the others, unless all have the most already.
  constexpr bool kTrades = B::kGroups > 1;
  constexpr int kAtLaunch = (64 << 10) / B::kThreads / 8 * 8;
  constexpr int kLoader = B::kGroups == 2 ? 40 : 32;
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kLoader) / B::kGroups;
  const Roles<B, Scheduler, Loop, Epilogue> roles(parameters);
  const int warp = device::warp_index();
  // In this order ptxas puts the loaders' code first, which starts the first loads a microsecond
  // sooner.
  if (warp >= kGroupWarps) {
    if (warp == kGroupWarps) roles.set_up();
    roles.wait_for_set_up();
    if constexpr (kTrades) wgmma::set_register_limit<kConsumer, kAtLaunch>();
    roles.consume(warp - kGroupWarps);
  } else {
    if constexpr (kTrades) wgmma::set_register_limit<kLoader, kAtLaunch>();
    const bool loads_operand = warp < roles.kOperandWarps;
    if (loads_operand && device::elect_one()) device::tma::prefetch_map(parameters.maps[warp]);
    const Work first = roles.first_work();
    roles.wait_for_set_up();
    if (warp == roles.kOperandWarps && parameters.loop.has_extras()) roles.load_extras(first);
    if (loads_operand && device::elect_one()) roles.load_operand(warp, first);
  }
#endif
}

}  // namespace merganser::matmul::hopper
