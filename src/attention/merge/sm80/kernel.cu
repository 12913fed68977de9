#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/common/softmax_combine.cuh"
#include "attention/merge/problem.h"
#include "device/launch.cuh"

namespace merganser::attention::merge::sm80 {
namespace {

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    merge_attention_kernel(const __grid_constant__ MergeProblem problem) {
  const int row_vectors = problem.size / kVectorWidth;
  const std::int64_t vector = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = vector / row_vectors;
  if (row >= problem.rows()) return;
  const int channel = static_cast<int>(vector % row_vectors) * kVectorWidth;
  const std::int64_t head = row % problem.heads;
  const std::int64_t token = row / problem.heads % problem.tokens;
  const std::int64_t batch = row / problem.heads / problem.tokens;

  float lse[2];
  device::Vector<T> values[2]{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Attended& part = i == 0 ? problem.a : problem.b;
    lse[i] = *part.lse.at<float>(batch, token, head);
    device::load_aligned_if<device::Reuse::none>(true, values[i],
                                                 part.out.at<T>(batch, token, head) + channel);
  }
  SoftmaxCombine combine(LogitUnit::of(1));
  combine.add(SoftmaxCombine::of_lse(lse[0]), values[0]);
  combine.add(SoftmaxCombine::of_lse(lse[1]), values[1]);
  combine.store<T>(problem.merged.out, problem.merged.lse, batch, token, head, channel);
}

}  // namespace

void run(const MergeProblem& problem, const Context& context) {
  const std::int64_t vectors = problem.rows() * problem.size / kVectorWidth;
  if (vectors == 0) return;
  const device::LaunchShape shape{.blocks = dim3(ceil_div<std::int64_t>(vectors, kThreads)),
                                  .threads = kThreads};
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    device::launch(merge_attention_kernel<T>, shape, context, problem);
  };
  if (problem.a.out.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.a.out.dtype, launch);
}

}  // namespace merganser::attention::merge::sm80
