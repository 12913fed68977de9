#include <cstdint>
#include <type_traits>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "rotary/problem.h"

namespace merganser::rotary {
namespace {

using device::Reuse;
using device::Vector;

constexpr int kThreads = 256;

// Threads take a head's pairs in order, `kWidth` each, and then the next head's.
template <int kWidth>
struct ThreadSlice {
  std::int64_t row;
  std::int64_t pair;

  __device__ explicit ThreadSlice(const Problem& problem) {
    const std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
    row = first / problem.pairs;
    pair = first % problem.pairs;
  }

  static void launch(void (*kernel)(Problem), const Problem& problem, const Context& context) {
    const auto blocks = ceil_div<std::int64_t>(problem.rows() * problem.pairs / kWidth, kThreads);
    if (blocks > 0)
      device::launch(kernel, {.blocks = dim3(blocks), .threads = kThreads}, context, problem);
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotary_vector_kernel(const __grid_constant__ Problem problem) {
  const ThreadSlice<kVectorWidth> slice(problem);
  if (slice.row >= problem.rows()) return;
  const auto [batch, token, head] = problem.row(slice.row);

  const T* x = problem.x.at<T>(batch, token, head) + slice.pair;
  Vector<T> first{};
  Vector<T> second{};
  device::load_aligned_if<Reuse::none>(true, first, x);
  device::load_aligned_if<Reuse::none>(true, second, x + problem.pairs);
  // A token's heads share its angles.
  Vector<float> cos{};
  Vector<float> sin{};
  device::load_aligned_if<Reuse::often>(true, cos, problem.cos.at<float>(token) + slice.pair);
  device::load_aligned_if<Reuse::often>(true, sin, problem.sin.at<float>(token) + slice.pair);

  const auto rotated = [&](const Vector<T>& own, const Vector<T>& other, float sign) {
    return Vector<T>::from([&](int i) { return own[i] * cos[i] + other[i] * (sin[i] * sign); });
  };
  T* out = problem.out.at<T>(batch, token, head) + slice.pair;
  device::store_aligned_if(true, rotated(first, second, -problem.direction), out);
  device::store_aligned_if(true, rotated(second, first, problem.direction), out + problem.pairs);
}

__global__ void __launch_bounds__(kThreads)
    rotary_scalar_kernel(const __grid_constant__ Problem problem) {
  const ThreadSlice<1> slice(problem);
  if (slice.row >= problem.rows()) return;
  const auto [batch, token, head] = problem.row(slice.row);
  const std::int64_t i = slice.pair;
  const std::int64_t j = i + problem.pairs;

  const float cos = *problem.cos.at<float>(token, i);
  const float sin = *problem.sin.at<float>(token, i) * problem.direction;
  const float first = device::load_float(problem.x, batch, token, head, i);
  const float second = device::load_float(problem.x, batch, token, head, j);
  device::store_float(first * cos - second * sin, problem.out, batch, token, head, i);
  device::store_float(second * cos + first * sin, problem.out, batch, token, head, j);
}

}  // namespace

void rotate_vectors(const Problem& problem, const Context& context) {
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    ThreadSlice<kVectorWidth>::launch(rotary_vector_kernel<T>, problem, context);
  };
  if (problem.x.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.x.dtype, launch);
}

void rotate_scalars(const Problem& problem, const Context& context) {
  ThreadSlice<1>::launch(rotary_scalar_kernel, problem, context);
}

}  // namespace merganser::rotary
