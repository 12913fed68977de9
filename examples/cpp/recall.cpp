// Stores a value under a key in the first token, and recalls it with the last.
// Usage: recall [cpu | sm80 | sm90]
#include <merganser/merganser.h>

#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace mg = merganser;

namespace {

// Zeroed memory that both the host and `device` can use. It lasts as long as the program.
void* allocate(mg::Device device, std::size_t bytes) {
  if (device.type == mg::DeviceType::cpu) return std::calloc(bytes + 1, 1);
#ifdef WITH_CUDA
  void* memory = nullptr;
  if (cudaMallocManaged(&memory, bytes + 1) == cudaSuccess) return std::memset(memory, 0, bytes);
#endif
  throw std::runtime_error("no GPU memory; the example needs a GPU and -DWITH_CUDA=ON");
}

mg::Tensor zeros(mg::Device device, mg::DType dtype, std::initializer_list<std::int64_t> shape) {
  mg::Tensor tensor(nullptr, dtype, device, shape);
  tensor.data = allocate(device, tensor.numel() * mg::size_of(dtype));
  return tensor;
}

// A bfloat16 is the upper half of a float.
void set(const mg::Tensor& tensor, std::int64_t i, float value) {
  static_cast<std::uint16_t*>(tensor.data)[i] = std::bit_cast<std::uint32_t>(value) >> 16;
}
float get(const mg::Tensor& tensor, std::int64_t i) {
  return std::bit_cast<float>(std::uint32_t{static_cast<std::uint16_t*>(tensor.data)[i]} << 16);
}

void recall(std::string_view variant) {
  constexpr std::int64_t kTokens = 4096;
  constexpr std::int64_t kSize = 128;
  constexpr std::int64_t kLastRow = (kTokens - 1) * kSize;
  const mg::Device device = variant == "cpu" ? mg::Device::cpu() : mg::Device::cuda(0);
  const auto rows = [&] { return zeros(device, mg::DType::bfloat16, {1, kTokens, 1, kSize}); };

  const mg::KdaArgs args{.q = rows(),
                         .k = rows(),
                         .v = rows(),
                         .g = rows(),
                         .beta = zeros(device, mg::DType::bfloat16, {1, kTokens, 1}),
                         .out = rows(),
                         .final_state = zeros(device, mg::DType::float32, {1, 1, kSize, kSize}),
                         .scale = 1.0,
                         .implementation = variant};
  set(args.k, 7, 1);
  set(args.beta, 0, 1);
  for (int i = 0; i < 4; ++i) set(args.v, i, static_cast<float>(i + 1));
  set(args.q, kLastRow + 7, 1);

  const std::size_t bytes = mg::kda_workspace_size(args);
  mg::kda(args, {.device = device, .workspace = allocate(device, bytes), .workspace_size = bytes});
#ifdef WITH_CUDA
  cudaDeviceSynchronize();
#endif

  std::printf("recalled");
  for (int i = 0; i < 4; ++i) std::printf(" %.2f", get(args.out, kLastRow + i));
  std::printf("\n");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    recall(argc > 1 ? argv[1] : "cpu");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
