#pragma once

#include "attention/latent/block.cuh"
#include "device/bulk_copy.cuh"
#include "device/global_memory.cuh"
#include "device/tma_streams.cuh"

namespace merganser::attention::latent {

// A warp of the warpgroup that fills the ring. Each has eight rows of every stage.
class Loader {
 public:
  __device__ Loader(const Parameters& parameters, Shared& shared, int warp)
      : p_(parameters), shared_(shared), cursor_(shared.signals), warp_(warp) {}

  __device__ __forceinline__ void load(const paged::Piece& piece) {
    int key = piece.blocks.begin * kStepKeys + warp_ * kBoxKeys;
    // Its page is looked up once the queries are on their way.
    if (key < piece.keys.end) prefetch_page_of(piece, key);
#pragma unroll 1
    for (int stage = 0; stage < kQueryStages; ++stage) load_queries(piece, stage);
#pragma unroll 1
    for (int steps = steps_of(piece); steps > 0; --steps, key += kStepKeys) load_keys(piece, key);
  }

 private:
  static_assert(kStepBoxes == kGroupWarps && kStageQueries == kStepKeys);
  static constexpr int kRowBytes = kLatentKeySize * 2;

  __device__ void prefetch_page_of(const paged::Piece& piece, int key) const {
    const View<2>& table = p_.problem.page_table;
    const std::int64_t entry =
        table.offset(piece.request.index, p_.problem.by_page_size.quotient(key));
    device::prefetch_to_l1(static_cast<const char*>(table.data) +
                           entry * (table.dtype == DType::int64 ? 8 : 4));
  }

  // kNoPage past the piece's last key.
  [[nodiscard]] __device__ int page_of(const paged::Piece& piece, int key) const {
    if (key >= piece.keys.end) return paged::kNoPage;
    return p_.problem.page_of(piece.request.index, key);
  }

  __device__ void load_queries(const paged::Piece& piece, int stage) {
    const int lane = device::lane_index();
    const int first_row = block_rank(p_) * kBlockRows + stage * kStageQueries + warp_ * kBoxKeys;
    const int rows = min(max(piece.rows - first_row, 0), kBoxKeys);
    cursor_->emptied.wait(cursor_.lap().previous());
    const std::uint32_t barrier = device::shared_address(&cursor_->filled);
    if (device::elect_one()) cursor_->filled.arrive_expecting(rows * kRowBytes);
    __syncwarp();
    if (lane < rows) {
      const auto [token, head] = piece.place(p_.problem, first_row + lane);
      device::tma::load_bytes(shared_.stages[cursor_.index()].queries[warp_ * kBoxKeys + lane],
                              p_.problem.q.at<std::uint16_t>(piece.request.batch, token, head),
                              kRowBytes, barrier);
    }
    cursor_.advance();
  }

  // TMA gives zeros for a negative page, and for slots before a page's first.
  __device__ void load_keys(const paged::Piece& piece, int key) {
    const int slot = static_cast<int>(p_.problem.by_page_size.remainder(key));
    const int page = device::uniform(page_of(piece, key));
    const device::tma::Corner corner{{page, 0, slot - box_shift(key, piece.keys.end), 0}};
    const device::tma::CachePolicy policy(p_.reads_once);
    void* box = shared_.stages[cursor_.index()].step.keys[warp_];
    cursor_->emptied.wait(cursor_.lap().previous());
    if (device::elect_one()) {
      shared_.missing[cursor_.index()].of_box[warp_] = static_cast<std::int8_t>(min(page, 0));
      const std::uint32_t barrier = cursor_->filled.arrive_expecting(kBoxKeys * kRowBytes);
      if (p_.cluster_blocks == 1) {
        device::tma::load(box, p_.cache, corner, barrier, policy);
      } else if (warp_ % 2 == block_rank(p_)) {
        device::tma::load_to_blocks(box, p_.cache, corner, barrier, 0b11, policy);
      }
    }
    cursor_.advance();
  }

  const Parameters& p_;
  Shared& shared_;
  StageCursor cursor_;
  int warp_;
};

}  // namespace merganser::attention::latent
