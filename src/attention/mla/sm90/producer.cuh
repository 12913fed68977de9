#pragma once

#include "attention/mla/sm90/config.cuh"
#include "attention/paged/latent_gather.cuh"
#include "device/global_memory.cuh"
#include "device/sm90/tma.cuh"

namespace merganser::attention::mla::sm90 {

// A warp of the producer warpgroup. Each has eight rows of every stage.
template <typename T, Load kLoad>
class Producer {
 public:
  __device__ Producer(const Parameters& parameters, SharedStorage& shared, int warp)
      : p_(parameters), shared_(shared), state_(shared.barriers), warp_(warp) {}

  __device__ __forceinline__ void run(const paged::KvSplit& work) {
    int key = work.blocks.begin * kStepKeys + warp_ * kBoxKeys;
    // Its page is looked up once the queries are on their way.
    if (key < work.keys.end) prefetch_page_of(work, key);
#pragma unroll 1
    for (int stage = 0; stage < kQueryStages; ++stage) load_queries(work, stage);
    if constexpr (kLoad == Load::gather) {
      gather_keys(work);
    } else {
#pragma unroll 1
      for (int steps = steps_of(work); steps > 0; --steps, key += kStepKeys) load_box(work, key);
    }
  }

 private:
  static_assert(kStepBoxes == kWarpgroupWarps && kStageQueries == kStepKeys);
  static constexpr int kRowBytes = kLatentKeySize * 2;

  __device__ void prefetch_page_of(const paged::KvSplit& work, int key) const {
    const View<2>& table = p_.problem.page_table;
    const std::int64_t entry =
        table.offset(work.request.index, p_.problem.by_page_size.quotient(key));
    device::prefetch_to_l1(static_cast<const char*>(table.data) +
                           entry * (table.dtype == DType::int64 ? 8 : 4));
  }

  // kNoPage past the split's last key.
  [[nodiscard]] __device__ int page_of(const paged::KvSplit& work, int key) const {
    if (key >= work.keys.end) return kNoPage;
    return p_.problem.page_of(work.request.index, key);
  }

  __device__ void load_queries(const paged::KvSplit& work, int stage) {
    const auto lane = static_cast<int>(paged::fresh_lane());
    const int first_row = block_rank(p_) * kBlockRows + stage * kStageQueries + warp_ * kBoxKeys;
    const int rows = min(max(work.rows - first_row, 0), kBoxKeys);
    state_->empty.wait(state_.phase().previous());
    const std::uint32_t barrier = device::shared_address(&state_->full);
    const int row_bytes = kLoad == Load::tma ? kRowBytes : 2 * p_.problem.key_size;
    if (device::elect_one()) {
      state_->full.arrive_expect_tx(rows * row_bytes);
    } else if (kLoad == Load::gather) {
      state_->full.arrive();
    }
    __syncwarp();
    if (lane < rows) {
      const auto [token, head] = work.token_head(p_.problem, first_row + lane);
      device::tma::load_bytes(shared_.stages[state_.index()].queries[warp_ * kBoxKeys + lane],
                              p_.problem.q.at<std::uint16_t>(work.request.batch, token, head),
                              row_bytes, barrier);
    }
    state_.advance();
  }

  // TMA gives zeros for a negative page, and for slots before a page's first.
  __device__ void load_box(const paged::KvSplit& work, int key) {
    const int slot = static_cast<int>(p_.problem.by_page_size.remainder(key));
    const int page = device::uniform(page_of(work, key));
    const device::tma::Coordinates corner{{page, 0, slot - box_shift(key, work.keys.end), 0}};
    const device::tma::CachePolicy policy(p_.reads_once);
    void* box = shared_.stages[state_.index()].step.keys[warp_];
    state_->empty.wait(state_.phase().previous());
    if (device::elect_one()) {
      shared_.missing[state_.index()].of_box[warp_] = static_cast<std::int8_t>(min(page, 0));
      const std::uint32_t barrier = state_->full.arrive_expect_tx(kBoxKeys * kRowBytes);
      if (p_.cluster_blocks == 1) {
        device::tma::load(box, p_.cache, corner, barrier, policy);
      } else if (warp_ % 2 == block_rank(p_)) {
        device::tma::load_multicast(box, p_.cache, corner, barrier, 0b11, policy);
      }
    }
    state_.advance();
  }

  [[nodiscard]] __device__ std::uint32_t box_of(int stage) const {
    return device::shared_address(shared_.stages[stage].step.keys[warp_]);
  }

  // 16-bit keys fill their stage by themselves. Float8 ones are widened kLag steps after they were
  // asked for: with more, the consumers would wait for that and the producer for a free stage.
  __device__ __forceinline__ void gather_keys(const paged::KvSplit& work) {
    using Latents = paged::LatentGather<T, kBoxKeys, paged::SmemLayout::swizzled(kBoxKeys)>;
    constexpr int kLag = 2;
    const Problem& problem = p_.problem;
    paged::PagedKvIterator<kStepKeys, true> latents(problem, work,
                                                    warp_ * kBoxKeys + Latents::own_row(problem));
    const bool float8 = Latents::is_float8(problem);
    const int steps = steps_of(work);
    int oldest = state_.index();
#pragma unroll 1
    for (int step = 0; step < steps + (float8 ? kLag : 0); ++step) {
      if (step < steps) {
        state_->empty.wait(state_.phase().previous());
        Latents::request(problem, box_of(state_.index()), latents);
        if (!float8) state_->full.arrive_after_cp_async();
        state_.advance();
      }
      device::cp_async::commit();
      if (!float8 || step < kLag) continue;
      device::cp_async::wait<kLag>();
      Latents::widen(problem, box_of(oldest));
      shared_.barriers[oldest].full.arrive();
      oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    }
  }

  const Parameters& p_;
  SharedStorage& shared_;
  State state_;
  int warp_;
};

}  // namespace merganser::attention::mla::sm90
