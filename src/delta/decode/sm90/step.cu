#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "delta/decode/sm80/step.cuh"
#include "device/cluster_limit.h"
#include "device/sm90/cluster.cuh"

namespace merganser::delta::decode {
namespace {

// A cluster takes a key head, and each of its blocks one of the value heads. All convolve the same
// queries and keys, which costs less than handing them over.
struct HeadsInCluster {
  static constexpr int kHeads = 1;

  static int cluster_blocks(int group) { return group; }
  __device__ static unsigned key_head() { return cuda::ptx::get_sreg_clusterid_x(); }
  __device__ static int first_head(int key_head, int group) {
    return key_head * group + static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank());
  }
  __device__ static bool saves_keys() { return cuda::ptx::get_sreg_cluster_ctarank() == 0; }
  // What is published came from the history, so its loads have ended.
  __device__ static void wait_for_readers() {
    __syncwarp();
    cluster::arrive_publishing();
    cluster::wait();
  }
};

// Two heads in turn hide each other's loads, which is better once they fill the card.
bool wants_clusters(const Ragged<StepProblem>& call, const Context& context) {
  constexpr int kMostBlocks = 8;
  if (call.empty() || call.packing.packed || !call.has_one_whole_token()) return false;
  const int group = call.heads / call.key_heads;
  const bool is_few =
      std::int64_t{call.batches} * call.heads <= device_info(context.device).multiprocessors;
  return group >= (is_few ? 2 : 3) && group <= std::min(kMostBlocks, max_cluster_blocks(context));
}

}  // namespace

void run_sm90(const Ragged<StepProblem>& call, const Context& context) {
  if (!wants_clusters(call, context)) return run_sm80(call, context);
  const StepProblem& problem = call;
  dispatch_pool(problem, [&]<typename Stored, StateLayout kLayout>() {
    if constexpr (std::is_same_v<Stored, AnyElement>) {
      run_sm80(call, context);
    } else {
      launch_heads<Stored, kLayout, HeadsInCluster>(problem, context);
    }
  });
}

}  // namespace merganser::delta::decode
