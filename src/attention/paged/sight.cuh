#pragma once

#include "attention/logits.cuh"
#include "attention/paged/schedule.h"

namespace merganser::attention::paged {

// The keys that a warp's 16 rows of a piece see. Rows past the piece's last see what that one does.
class Sight {
 public:
  __device__ Sight(const Problem& problem, const Piece& piece, int first_row) {
    const auto visible = [&](int row) {
      const int own = piece.first_row + min(first_row + row, piece.rows - 1);
      const auto query = static_cast<int>(problem.by_group.quotient(own));
      return problem.visible(piece.request, query, query) & piece.keys;
    };
    of_all_ = visible(0) & visible(device::kTile - 1);
    own_[0] = visible(device::tile_row(0));
    own_[1] = visible(device::tile_row(1));
  }

  [[nodiscard]] __device__ bool sees_all(int first_key, int keys) const {
    return of_all_.begin <= first_key && first_key + keys <= of_all_.end;
  }

  template <int kTiles>
  __device__ __forceinline__ void to_logits(device::Tile (&scores)[kTiles], const Scoring& scoring,
                                            int first_key) const {
    if (!scoring.is_plain()) scale_scores(scores, scoring.scale);
    if (scoring.softcap > 0) apply_softcap(scores, scoring.softcap);
    if (!sees_all(first_key, kTiles * device::kTile)) keep_ranges(scores, own_, first_key);
  }

  // Whether any key's scores are NaN, as those of a StandIn are in every row.
  template <int kTiles>
  __device__ __forceinline__ static bool may_lack_keys(const device::Tile (&scores)[kTiles]) {
    return __any_sync(device::kAllLanes, isnan(largest_positive(scores, 0))) != 0;
  }

  // Masks the keys of negative pages. Those of pages past the cache stay NaN.
  template <int kTiles>
  __device__ __forceinline__ static void hide_absent_keys(device::Tile (&logits)[kTiles],
                                                          const Problem& problem,
                                                          const Piece& piece, int first_key) {
    // A bit for each of a lane's elements, which come two in every eight columns.
    unsigned absent = 0;
#pragma unroll 1
    for (int first = 0; first < kTiles * device::kTile; first += kWarpSize) {
      const int key = first_key + first + device::lane_index();
      const bool none =
          piece.keys.contains(key) && problem.page_of(piece.request.index, key) == kNoPage;
      const unsigned columns = __ballot_sync(device::kAllLanes, none) >> device::tile_column(0);
      absent |= (columns & 0x03030303) << first / kWarpSize * 2;
    }
    change_each(logits, [&](float x, int, int offset) {
      return (absent & 1U << (offset % kWarpSize + offset / kWarpSize * 2)) != 0 ? -INFINITY : x;
    });
  }

 private:
  Range own_[2];  // of each of the lane's rows
  Range of_all_;
};

}  // namespace merganser::attention::paged
