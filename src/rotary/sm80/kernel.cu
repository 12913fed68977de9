#include <cstdint>
#include <type_traits>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "rotary/head_slice.cuh"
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

  __device__ explicit ThreadSlice(std::int64_t pairs) {
    const std::int64_t first = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
    row = first / pairs;
    pair = first % pairs;
  }

  static void launch(void (*kernel)(Problem), const Problem& problem, const Context& context) {
    const std::int64_t pairs = problem.rows() * (problem.rotation.size / 2);
    const auto blocks = ceil_div<std::int64_t>(pairs / kWidth, kThreads);
    if (blocks > 0)
      device::launch(kernel, {.blocks = dim3(blocks), .threads = kThreads}, context, problem);
  }
};

// For whole heads in halves, and one float32 table for all batches.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotary_vector_kernel(const __grid_constant__ Problem problem) {
  const Rotation& rotation = problem.rotation;
  const ThreadSlice<kVectorWidth> slice(rotation.pairs);
  if (slice.row >= problem.rows()) return;
  const auto [batch, token, head] = problem.row(slice.row);

  const T* x = problem.x.at<T>(batch, token, head) + slice.pair;
  Vector<T> first{};
  Vector<T> second{};
  device::load_aligned_if<Reuse::none>(true, first, x);
  device::load_aligned_if<Reuse::none>(true, second, x + rotation.pairs);
  // A token's heads share its angles.
  Vector<float> cos{};
  Vector<float> sin{};
  device::load_aligned_if<Reuse::often>(true, cos, rotation.cos.at<float>(0, token) + slice.pair);
  device::load_aligned_if<Reuse::often>(true, sin, rotation.sin.at<float>(0, token) + slice.pair);

  const auto rotated = [&](const Vector<T>& own, const Vector<T>& other, float sign) {
    return Vector<T>::from([&](int i) { return own[i] * cos[i] + other[i] * (sin[i] * sign); });
  };
  T* out = problem.out.at<T>(batch, token, head) + slice.pair;
  device::store_aligned_if(true, rotated(first, second, -rotation.direction), out);
  device::store_aligned_if(true, rotated(second, first, rotation.direction), out + rotation.pairs);
}

// Threads take a head's slices in order, for a bundle of heads at once, and then the next bundle's.
struct Bundles {
  Divisor by_slices, by_bundles, by_tokens;
  unsigned threads;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    rotary_slice_kernel(const __grid_constant__ Problem problem, const Bundles bundles) {
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= bundles.threads) return;
  const unsigned bundle = bundles.by_slices.quotient(thread);
  const unsigned head = bundles.by_bundles.remainder(bundle) * HeadSlice::kHeads;
  const unsigned batch = bundles.by_tokens.quotient(bundles.by_bundles.quotient(bundle));
  const unsigned token = bundles.by_tokens.remainder(bundles.by_bundles.quotient(bundle));
  HeadSlice slice(problem.rotation, static_cast<int>(bundles.by_slices.remainder(thread)));

  Vector<T> vectors[HeadSlice::kHeads][2]{};
#pragma unroll
  for (int h = 0; h < HeadSlice::kHeads; ++h) {
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      device::load_aligned_if<Reuse::none>(
          head + h < problem.heads, vectors[h][v],
          problem.x.at<T>(batch, token, head + h) + slice.channel(v));
    }
  }
  slice.load_angles(batch, token);

#pragma unroll
  for (int h = 0; h < HeadSlice::kHeads; ++h) {
    HeadSlice::Values x;
#pragma unroll
    for (int i = 0; i < HeadSlice::kChannels; ++i)
      x[i] = vectors[h][i / kVectorWidth][i % kVectorWidth];
    slice.turn(x);
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      device::store_aligned_if(head + h < problem.heads,
                               Vector<T>::from([&](int i) { return x[v * kVectorWidth + i]; }),
                               problem.out.at<T>(batch, token, head + h) + slice.channel(v));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    rotary_scalar_kernel(const __grid_constant__ Problem problem) {
  const Rotation& rotation = problem.rotation;
  const ThreadSlice<1> slice(rotation.size / 2);
  if (slice.row >= problem.rows()) return;
  const auto [batch, token, head] = problem.row(slice.row);
  const std::int64_t still = 2 * (slice.pair - rotation.pairs);
  const auto [i, j] = still < 0
                          ? rotation.turning(slice.pair)
                          : Rotation::Channels{rotation.still(still), rotation.still(still + 1)};

  float first = device::load_float(problem.x, batch, token, head, i);
  float second = device::load_float(problem.x, batch, token, head, j);
  if (still < 0) {
    const std::int64_t row = rotation.table_row(batch, token);
    const auto angle = [&](const View<3>& table) {
      return row < 0 ? NAN : device::load_float(table, batch, row, slice.pair);
    };
    const float cos = angle(rotation.cos);
    const float sin = angle(rotation.sin) * rotation.direction;
    const float turned = fmaf(first, cos, -second * sin);
    second = fmaf(first, sin, second * cos);
    first = turned;
  }
  device::store_float(first, problem.out, batch, token, head, i);
  device::store_float(second, problem.out, batch, token, head, j);
}

bool is_plain(const Rotation& r) {
  return !r.positions && !r.interleaved && 2 * r.pairs == r.size && r.cos.dtype == DType::float32 &&
         r.cos.stride[0] == 0 && r.sin.stride[0] == 0;
}

template <typename T>
void launch_slices(const Problem& problem, const Context& context) {
  const std::int64_t slices = problem.rotation.size / HeadSlice::kChannels;
  const auto bundles = ceil_div<std::int64_t>(problem.heads, HeadSlice::kHeads);
  const auto threads = static_cast<unsigned>(problem.batches * problem.tokens * bundles * slices);
  if (threads == 0) return;
  device::launch(rotary_slice_kernel<T>,
                 {.blocks = ceil_div<unsigned>(threads, kThreads), .threads = kThreads}, context,
                 problem, {Divisor(slices), Divisor(bundles), Divisor(problem.tokens), threads});
}

}  // namespace

void rotate_vectors(const Problem& problem, const Context& context) {
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    if (!is_plain(problem.rotation)) return launch_slices<T>(problem, context);
    ThreadSlice<kVectorWidth>::launch(rotary_vector_kernel<T>, problem, context);
  };
  if (problem.x.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.x.dtype, launch);
}

void rotate_scalars(const Problem& problem, const Context& context) {
  ThreadSlice<1>::launch(rotary_scalar_kernel, problem, context);
}

}  // namespace merganser::rotary
