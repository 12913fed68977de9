// An epilogue of one's own: a query projection with the rotary position embedding fused into it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <merganser/epilogue.cuh>

namespace {

namespace mg = merganser;
using mg::matmul::Patch;
using mg::matmul::Strip;

constexpr int kTokens = 300;
constexpr int kHidden = 256;
constexpr int kHeadSize = 128;
constexpr int kColumns = 3 * kHeadSize;

__host__ __device__ float angle_of(int token, int column) {
  const auto dimension = static_cast<float>(column % kHeadSize);
  return static_cast<float>(token) * powf(10000.0F, -dimension / kHeadSize);
}

// Rotates each pair of neighbouring columns. A lane holds both, in slots 2j and 2j + 1.
struct Rotate {
  template <typename Io>
  __device__ __forceinline__ void operator()(Patch& patch, Io& /*io*/) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Strip& strip = patch.strips[side];
      const mg::matmul::Place& at = patch.places[side];
      Strip::for_each([&](Strip::Index even) {
        if (even.slot % 2 != 0) return;
        const Strip::Index odd{even.half, even.slot + 1};
        const float angle = angle_of(at.row + even.row(), at.column + even.column());
        const float sine = __sinf(angle);
        const float cosine = __cosf(angle);
        const float rotated = strip[even] * cosine - strip[odd] * sine;
        strip[odd] = strip[even] * sine + strip[odd] * cosine;
        strip[even] = rotated;
      });
    }
  }
};

// Filled with quarters from -1 to 1.
template <typename T>
T* allocate(int count) {
  T* data = nullptr;
  mg::gpu::check(cudaMallocManaged(&data, count * sizeof(T)), "allocating");
  for (int i = 0; i < count; ++i) data[i] = static_cast<float>(i * 7 % 1009 % 9 - 4) / 4;
  return data;
}

// The largest difference from the same product rotated on the host, as a share of the largest
// value.
template <mg::Tier kTier>
float error_of() {
  auto* x = allocate<__nv_bfloat16>(kTokens * kHidden);
  auto* weight = allocate<__nv_bfloat16>(kColumns * kHidden);
  auto* queries = allocate<float>(kTokens * kColumns);
  const mg::Device gpu = mg::Device::cuda();
  mg::gemm_with_epilogue<kTier>({x, mg::DType::bfloat16, gpu, {kTokens, kHidden}},
                                {weight,
                                 mg::DType::bfloat16,
                                 gpu,
                                 {kHidden, kColumns},
                                 {1, kHidden}},  // transposed by its strides
                                {queries, mg::DType::float32, gpu, {kTokens, kColumns}}, Rotate{},
                                {.device = gpu});
  mg::gpu::check(cudaDeviceSynchronize(), "running");

  float largest = 0;
  float worst = 0;
  for (int token = 0; token < kTokens; ++token) {
    for (int column = 0; column < kColumns; column += 2) {
      float acc[2]{};
      for (int i = 0; i < 2 * kHidden; ++i)
        acc[i / kHidden] +=
            float{x[token * kHidden + i % kHidden]} * float{weight[column * kHidden + i]};
      const float angle = angle_of(token, column);
      const float* got = &queries[token * kColumns + column];
      largest = std::max(largest, std::hypot(acc[0], acc[1]));
      const float error =
          std::hypot(got[0] - (acc[0] * std::cos(angle) - acc[1] * std::sin(angle)),
                     got[1] - (acc[0] * std::sin(angle) + acc[1] * std::cos(angle)));
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  for (void* data : std::initializer_list<void*>{x, weight, queries}) cudaFree(data);
  return worst / largest;
}

}  // namespace

int main() try {
  float error = error_of<mg::Tier::sm80>();
  if (mg::gpu::device_info(0).capability == 90) error = std::max(error, error_of<mg::Tier::sm90>());
  std::printf("rotated queries are off by %.1e\n", error);
  return error < 1e-3F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
