// What is left once every chunk has its gradients.
#include "core/gpu.h"
#include "delta/kda/unused_rows.cuh"
#include "delta/kda_backward/problem.h"
#include "device/launch.cuh"
#include "device/reduce.cuh"

namespace merganser::delta::kda_backward {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoadsAtOnce = 8;

// One head's gradients of a_log and dt_bias, summed in a fixed order.
__device__ void reduce_gate_partials(const KdaBackwardProblem& p, GatePartials gate_partials,
                                     int head) {
  __shared__ float4 parts[kThreads];
  const int keys = gate_partials.width;
  const int width = 2 * keys;
  const int thread = static_cast<int>(threadIdx.x);
  const int rows_at_once = 4 * kThreads / width;
  const auto* column = reinterpret_cast<const float4*>(gate_partials.data) + thread % (width / 4);
  float4 part{};
  for (std::int64_t first = 4 * thread / width; first < gate_partials.chunks;
       first += kLoadsAtOnce * rows_at_once) {
    float4 loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const std::int64_t chunk = first + i * rows_at_once;
      loaded[i] =
          chunk < gate_partials.chunks ? column[(chunk * p.heads + head) * (width / 4)] : float4{};
    }
#pragma unroll
    for (const float4& x : loaded) part = {part.x + x.x, part.y + x.y, part.z + x.z, part.w + x.w};
  }
  parts[thread] = part;
  float sum = boundaries_are_bad(p) ? NAN : 0;
  auto* sums = reinterpret_cast<float*>(parts);
  if (thread < width) {
    for (int i = 0; i < rows_at_once; ++i) sum += sums[i * width + thread];
    sums[thread] = sum;
  }
  __syncthreads();

  const bool by_channel = p.rule == Rule::kda;
  if (p.grad_dt_bias && by_channel && thread < p.key_size)
    store_float(sums[keys + thread], p.grad_dt_bias, head, thread);
  // A warp for each sum over the channels.
  const int of = warp_index();
  if (of > 1) return;
  sum = 0;
  for (int i = lane_index(); i < keys; i += kWarpSize) sum += sums[of * keys + i];
  sum = warp_sum(sum);
  if (lane_index() != 0) return;
  if (of == 0) store_float(sum, p.grad_a_log, head);
  if (of == 1 && p.grad_dt_bias && !by_channel) store_float(sum, p.grad_dt_bias, head);
}

__global__ void __launch_bounds__(kThreads)
    kda_finish_kernel(const __grid_constant__ KdaBackwardProblem p, GatePartials gate_partials,
                      int reducing_blocks) {
  const int block = static_cast<int>(blockIdx.x);
  if (block < reducing_blocks) return reduce_gate_partials(p, gate_partials, block);
  const UnusedRows rows(p, block - reducing_blocks, static_cast<int>(gridDim.x) - reducing_blocks);
  rows.fill(p.grad_q, p.key_heads, p.key_size);
  rows.fill(p.grad_k, p.key_heads, p.key_size);
  rows.fill(p.grad_v, p.heads, p.value_size);
  rows.fill(p.grad_g, p.heads, p.rule == Rule::kda ? p.key_size : 1);
  rows.fill(p.grad_beta, p.heads, 1);
}

}  // namespace

void launch_finish(const KdaBackwardProblem& p, GatePartials gate_partials,
                   const Context& context) {
  const int reducing_blocks = p.gate == Gate::log ? 0 : p.heads;
  const int zeroing_blocks = p.packed ? device_info(context.device).multiprocessors : 0;
  launch(kda_finish_kernel, {.blocks = dim3(reducing_blocks + zeroing_blocks), .threads = kThreads},
         context, p, gate_partials, reducing_blocks);
}

}  // namespace merganser::delta::kda_backward
