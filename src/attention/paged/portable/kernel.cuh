#pragma once

#include <cstdint>

#include "attention/paged/blend.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/portable/loader.cuh"
#include "attention/paged/portable/team.cuh"
#include "attention/paged/schedule.cuh"
#include "device/dependent_launch.cuh"

// Paged and latent attention on mma.sync. Each thread block is one member of a worker.
namespace merganser::attention::paged::portable {

// Blends the teams' results and the sinks, and writes eight channels for each thread.
template <typename L>
__device__ void write_piece(const Problem& problem, const Plan& plan, const Piece& piece,
                            const typename L::Results& results) {
  constexpr int kRowVectors = L::kValueSize / kVectorWidth;
  const int channel = static_cast<int>(threadIdx.x) % kRowVectors * kVectorWidth;
  if (channel >= problem.value_size) return;
  const int sources = teams_share_rows(piece) ? L::kTeams : 1;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kRowVectors; row < piece.rows;
       row += L::kThreads / kRowVectors) {
    const Piece::Place place = piece.place(problem, row);
    Blend blend(problem.unit);
#pragma unroll 1
    for (int i = 0; i < sources; ++i) {
      const int source = row + i * kTile;
      const auto values =
          *reinterpret_cast<const device::Vector<float>*>(&results.values[source][channel]);
      blend.add(results.totals[source], values);
    }
    if (piece.whole()) {
      blend.add_sink(problem, piece.request, place.head);
      blend.store<typename L::T>(problem.out, problem.lse, piece.request.batch, place.token,
                                 place.head, channel);
    } else {
      const std::int64_t partial = plan.partial(piece, piece.part, row);
      const auto values = blend.values<float>();
      const auto carrying = device::Vector<float>::from(
          [&](int i) { return carrying_sum(values[i], blend.total().sum, i); });
      device::store_aligned_if(true, carrying,
                               plan.partial_out + partial * problem.value_size + channel);
      if (channel == 0) plan.partial_maxima[partial] = blend.total().maximum;
    }
  }
}

template <typename L>
__global__ void __launch_bounds__(L::kThreads, L::kBlocksPerSm)
    paged_attention_kernel(const __grid_constant__ Problem problem,
                           const __grid_constant__ Plan plan) {
  auto& storage = device::shared_storage<typename L::Storage>();
  const std::uint32_t stages = device::shared_address(storage.stages);
  device::allow_dependent_launch();

  Agenda& agenda = storage.agenda;
  if (device::warp_index() == 0) {
    const Walk walk = start_walk(problem, plan, static_cast<int>(blockIdx.y), From::first_unit,
                                 static_cast<int>(blockIdx.x));
    if (threadIdx.x == 0) agenda.walk = walk;
    agenda.find(problem, plan, 0);
  } else {
    fetch_stand_in();
  }
  __syncthreads();

  for (int turn = 0; agenda.found[turn]; turn ^= 1) {
    const Piece& piece = agenda.pieces[turn];
    const Range blocks = piece.blocks;
    Loader<L> loader(problem, piece);
    TeamMember<L> member(problem, piece, storage);
    const auto refill = [&](int stage, int block) {
      if (block < blocks.end) loader.start_next_block(stages + stage * L::kStageBytes);
      device::async_copy::commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < L::kStages; ++stage) refill(stage, blocks.begin + stage);
    agenda.find(problem, plan, turn ^ 1);

    // A stage is refilled as soon as it has been used, so that nearly all are always in flight.
#pragma unroll 1
    for (int block = blocks.begin, stage = 0; block < blocks.end; ++block) {
      device::async_copy::wait<L::kStages - 1>();
      __syncthreads();
      member.attend_to_block(stages + stage * L::kStageBytes, block * L::kKeys);
      __syncthreads();
      refill(stage, block + L::kStages);
      stage = stage + 1 == L::kStages ? 0 : stage + 1;
    }
    member.store_results();
    __syncthreads();
    write_piece<L>(problem, plan, piece, storage.results);
    __syncthreads();
  }
}

}  // namespace merganser::attention::paged::portable
