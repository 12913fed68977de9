#pragma once

#include <cstdint>

#include "attention/paged/portable/layout.cuh"
#include "attention/paged/portable/operands.cuh"
#include "attention/paged/sight.cuh"
#include "attention/softmax.cuh"
#include "device/mma.cuh"

namespace merganser::attention::paged::portable {

// A tile of at most 16 rows, as in decoding, would busy only one team. So all teams take those
// rows, and each a part of every block's keys.
__device__ inline bool teams_share_rows(const Piece& piece) { return piece.rows <= kTile; }

// A warp's part in its team's attention to one piece.
template <typename L>
class TeamMember {
  using T = L::T;
  using Cache = Operands<T, L::kFloat8>;
  using Tile = device::Tile;

 public:
  __device__ TeamMember(const Problem& problem, const Piece& piece, L::Storage& storage)
      : problem_(problem),
        piece_(piece),
        storage_(storage),
        team_(device::warp_index() / L::kTeamWarps),
        member_(device::warp_index() % L::kTeamWarps),
        shares_rows_(teams_share_rows(piece)),
        idle_(first_row() >= piece.rows),
        sight_(problem, piece, first_row()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row() + device::tile_row(half), piece.rows - 1);
      const auto [token, query_head] = piece.place(problem, row);
      const int first = member_ * L::kKeyTiles * kTile;
      const T* query = problem.q.at<T>(piece.request.batch, token, query_head) + first;
      const int channels = (L::kLatent ? L::kKeySize : problem.key_size) - first;
#pragma unroll
      for (int t = 0; t < L::kKeyTiles; ++t)
        Cache::load_query(queries_[t], half, query + t * kTile, channels - t * kTile);
    }
  }

  __device__ void attend_to_block(std::uint32_t stage, int first_key) {
    if (shares_rows_) {
      attend<1>(stage + team_ * kTile * L::kPitch, first_key + team_ * kTile);
    } else if (!idle_) {
      attend<L::kTeams>(stage, first_key);
    }
  }

  __device__ void store_results() {
    if (idle_) return;
    const auto result = softmax_.finish(problem_.unit, piece_.request.valid ? -INFINITY : NAN);
    const float scale = problem_.v_scale;
    scale_rows(sums_, {{result.factors.x[0] * scale, result.factors.x[1] * scale}});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = team_ * kTile + device::tile_row(half);
      float* values = &storage_.results.values[row][member_ * L::kValueTiles * kTile];
#pragma unroll
      for (int t = 0; t < L::kValueTiles; ++t)
        Cache::store_sums(sums_[t], half, values + t * kTile);
      if (member_ == 0 && device::tile_column(0) == 0)
        storage_.results.totals[row] = {softmax_.subtrahend(half), result.total.x[half]};
    }
  }

 private:
  static constexpr int kTileBytes = kTile * L::kElementBytes;

  [[nodiscard]] __device__ int first_row() const { return shares_rows_ ? 0 : team_ * kTile; }

  // To kTiles times 16 keys.
  template <int kTiles>
  __device__ __forceinline__ void attend(std::uint32_t keys, int first_key) {
    const int lane = device::lane_index();
    keys += lane % kTile * L::kPitch + lane / kTile * 16;
    Tile scores[kTiles]{};
    multiply(typename Cache::KeyConversion(), [&](auto& conversion) {
      score(scores, keys + member_ * L::kKeyTiles * kTileBytes, conversion);
    });
    if constexpr (L::kTeamWarps > 1) sum_over_team(scores);

    const bool may_lack_keys = Sight::may_lack_keys(scores);
    sight_.to_logits(scores, problem_.scoring(), first_key);
    if (may_lack_keys) [[unlikely]]
      Sight::hide_absent_keys(scores, problem_, piece_, first_key);
    const RowValues factors = softmax_.update(scores, problem_.unit);
    // After the first few blocks, a row's maximum seldom moves.
    if (__any_sync(device::kAllLanes, factors.x[0] != 1 || factors.x[1] != 1))
      scale_rows(sums_, factors);
    multiply(typename Cache::ValueConversion(), [&](auto& conversion) {
      add_values(scores, keys + L::kValueOffset + member_ * L::kValueTiles * kTileBytes,
                 conversion);
    });
  }

  // `product(conversion)` adds a product with the cache to its accumulators.
  __device__ __forceinline__ static void multiply(auto conversion, auto&& product) {
    product(conversion);
    if constexpr (L::kFloat8) {
      OnlyNans nans;
      if (conversion.met_nan()) [[unlikely]]
        product(nans);
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void score(Tile (&scores)[kTiles], std::uint32_t keys,
                                        auto& conversion) const {
#pragma unroll
    for (int c = 0; c < L::kKeyTiles; c += Cache::kTilesOfLoad) {
#pragma unroll
      for (int k = 0; k < kTiles; ++k) {
        device::PackedTile<T> tiles[Cache::kTilesOfLoad];
        Cache::load_keys(tiles, keys + k * kTile * L::kPitch + c * kTileBytes, conversion);
#pragma unroll
        for (int i = 0; i < Cache::kTilesOfLoad; ++i)
          device::mma(scores[k], queries_[c + i], tiles[i]);
      }
    }
  }

  // Every member adds in the same order, and so gets the same weights.
  template <int kTiles>
  __device__ __forceinline__ void sum_over_team(Tile (&scores)[kTiles]) {
    const auto place = [&](int member, int i) -> float4& {
      const int warp = team_ * L::kTeamWarps + member;
      return storage_.exchange[(warp * 2 * L::kTeams + i) * kWarpSize + device::lane_index()];
    };
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float* x = &scores[i / 2].x[i % 2 * 4];
      place(member_, i) = {x[0], x[1], x[2], x[3]};
    }
    // Constant ids, for a kernel that computes one is given all sixteen barriers.
    static_assert(L::kTeams == 2);
    if (team_ == 0) {
      device::sync_group(1, L::kTeamWarps * kWarpSize);
    } else {
      device::sync_group(2, L::kTeamWarps * kWarpSize);
    }
#pragma unroll
    for (int k = 0; k < kTiles; ++k) {
#pragma unroll
      for (int member = 0; member < L::kTeamWarps; ++member) {
        const float4 a = place(member, 2 * k);
        const float4 b = place(member, 2 * k + 1);
        const Tile share{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        scores[k] = member == 0 ? share : scores[k] + share;
      }
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void add_values(const Tile (&weights)[kTiles], std::uint32_t values,
                                             auto& conversion) {
#pragma unroll
    for (int k = 0; k < kTiles; ++k) {
      const auto packed = Cache::pack_weights(weights[k]);
#pragma unroll
      for (int c = 0; c < L::kValueTiles; c += Cache::kTilesOfLoad) {
        device::PackedTile<T> tiles[Cache::kTilesOfLoad];
        Cache::load_values(tiles, values + k * kTile * L::kPitch + c * kTileBytes, conversion);
#pragma unroll
        for (int i = 0; i < Cache::kTilesOfLoad; ++i) device::mma(sums_[c + i], packed, tiles[i]);
      }
    }
  }

  const Problem& problem_;
  const Piece& piece_;
  L::Storage& storage_;
  int team_;
  int member_;
  bool shares_rows_;
  bool idle_;
  Sight sight_;
  device::PackedTile<T> queries_[L::kKeyTiles];
  Tile sums_[L::kValueTiles]{};
  OnlineSoftmax softmax_;
};

}  // namespace merganser::attention::paged::portable
