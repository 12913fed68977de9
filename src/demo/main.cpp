// `merganser demo`: KDA at a Kimi shape on the best device, checked against the recurrence.
// It is a program of its own so that it needs no framework.
#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <random>
#include <span>
#include <vector>

#include "core/registry.h"
#include "core/scalar.h"
#include "demo/machine.h"
#include "merganser/merganser.h"

namespace merganser::demo {
namespace {

constexpr int kSize = 128;
constexpr double kLowerBound = -5;
constexpr double kTolerance = 0.01;

// A tensor with its memory on the device, and a copy on the host.
template <typename Element>
struct Array {
  std::vector<Element> host;
  std::shared_ptr<void> memory;
  Tensor tensor;

  Array(Device device, DType dtype, std::initializer_list<std::int64_t> shape)
      : tensor(nullptr, dtype, device, shape) {
    host.resize(tensor.numel());
    memory = allocate(device, bytes());
    tensor.data = memory.get();
  }

  [[nodiscard]] std::size_t bytes() const { return host.size() * sizeof(Element); }
  void upload() { copy(tensor.device, tensor.data, host.data(), bytes()); }
  void download() { copy(tensor.device, host.data(), tensor.data, bytes()); }
};

using Bfloat16Array = Array<std::uint16_t>;

Bfloat16Array random_array(Device device, std::initializer_list<std::int64_t> shape,
                           unsigned seed) {
  // Drawing from a table is much quicker than 10^8 fresh normal numbers.
  std::minstd_rand random(seed);
  std::normal_distribution<float> normal;
  std::vector<std::uint16_t> table(4096);
  for (auto& x : table) x = cpu::to_bfloat16(normal(random));
  Bfloat16Array array(device, DType::bfloat16, shape);
  for (auto& x : array.host) x = table[random() % table.size()];
  array.upload();
  return array;
}

struct Layer {
  std::int64_t tokens;
  std::int64_t heads;
  Device device;
  Bfloat16Array q = random_array(device, {1, tokens, heads, kSize}, 1);
  Bfloat16Array k = random_array(device, {1, tokens, heads, kSize}, 2);
  Bfloat16Array v = random_array(device, {1, tokens, heads, kSize}, 3);
  Bfloat16Array g = random_array(device, {1, tokens, heads, kSize}, 4);
  Bfloat16Array beta = random_array(device, {1, tokens, heads}, 5);
  Bfloat16Array a_log = random_array(device, {heads}, 6);
  Bfloat16Array out{device, DType::bfloat16, {1, tokens, heads, kSize}};
  Array<float> state{device, DType::float32, {1, heads, kSize, kSize}};
};

struct RelativeError {
  double difference = 0;
  double size = 0;

  void add(double got, double expected) {
    difference += (got - expected) * (got - expected);
    size += expected * expected;
  }
  [[nodiscard]] double value() const { return std::sqrt(difference / size); }
};

// Walks one head token by token in float64.
void compare_head(const Layer& layer, std::int64_t head, RelativeError& out,
                  RelativeError& final_state) {
  using Row = std::array<double, kSize>;
  constexpr auto sigmoid = cpu::sigmoid<double>;
  const double rate = std::exp(double{cpu::from_bfloat16(layer.a_log.host[head])});
  std::vector<Row> state(kSize);
  for (std::int64_t token = 0; token < layer.tokens; ++token) {
    const std::int64_t index = token * layer.heads + head;
    const auto row = [&](const Bfloat16Array& array, bool normalised = false) {
      Row x{};
      double squares = 1e-6;
      for (int i = 0; i < kSize; ++i) {
        x[i] = cpu::from_bfloat16(array.host[index * kSize + i]);
        squares += x[i] * x[i];
      }
      for (double& element : x) element /= normalised ? std::sqrt(squares) : 1;
      return x;
    };
    const Row q = row(layer.q, true);
    const Row k = row(layer.k, true);
    const Row g = row(layer.g);
    const double beta = sigmoid(cpu::from_bfloat16(layer.beta.host[index]));
    Row u = row(layer.v);
    Row o{};
    for (int i = 0; i < kSize; ++i) {
      const double decay = std::exp(kLowerBound * sigmoid(rate * g[i]));
      for (int j = 0; j < kSize; ++j) u[j] -= k[i] * (state[i][j] *= decay);
    }
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) o[j] += q[i] * (state[i][j] += beta * k[i] * u[j]);
    }
    const Row got = row(layer.out);
    for (int j = 0; j < kSize; ++j) out.add(got[j], o[j] / std::sqrt(kSize));
  }
  for (int i = 0; i < kSize * kSize; ++i) {
    final_state.add(layer.state.host[head * kSize * kSize + i], state[i / kSize][i % kSize]);
  }
}

struct Choice {
  const DeviceInfo* device;
  std::string_view variant;
};

// Variants are listed fastest first, and the CPU's is last.
Choice best_choice() {
  for (const auto& variant : find_operator("kda").variants) {
    if (is_opt_in(variant.tier)) continue;
    for (int index = -1; index < gpu::device_count(); ++index) {
      const DeviceInfo& info = device_info(index < 0 ? Device::cpu() : Device::cuda(index));
      if (!tier_refusal(variant.tier, info)) return {.device = &info, .variant = variant.name};
    }
  }
  throw Unsupported("no variant of kda runs here");
}

bool run() {
  if (const auto problem = gpu::driver_problem())
    std::fprintf(stderr, "merganser demo: no GPU can be used, for %s\n", problem->c_str());
  const auto [info, variant] = best_choice();
  const bool on_gpu = info->device.type == DeviceType::cuda;
  Layer layer{.tokens = on_gpu ? 8192 : 1024, .heads = on_gpu ? 96 : 32, .device = info->device};
  std::printf("Kimi delta attention: %ld tokens x %ld heads of %d, bfloat16\n", layer.tokens,
              layer.heads, kSize);
  std::printf("  device    %s, variant %s\n", info->name.c_str(), std::string(variant).c_str());

  const KdaArgs args{.q = layer.q.tensor,
                     .k = layer.k.tensor,
                     .v = layer.v.tensor,
                     .g = layer.g.tensor,
                     .beta = layer.beta.tensor,
                     .a_log = layer.a_log.tensor,
                     .out = layer.out.tensor,
                     .final_state = layer.state.tensor,
                     .gate = Gate::bounded,
                     .lower_bound = kLowerBound,
                     .l2norm = true,
                     .beta_sigmoid = true,
                     .implementation = variant};
  const std::size_t workspace_size = kda_workspace_size(args);
  const auto workspace = allocate(layer.device, workspace_size);
  const Context context{
      .device = layer.device, .workspace = workspace.get(), .workspace_size = workspace_size};

  const std::size_t tensor_bytes = layer.q.bytes();
  const double copy_seconds = median_seconds(
      layer.device, [&] { copy(layer.device, args.out.data, args.q.data, tensor_bytes); });
  const double seconds = median_seconds(layer.device, [&] { kda(args, context); });
  const double bandwidth = 2 * static_cast<double>(tensor_bytes) / copy_seconds;
  const double floor =
      static_cast<double>(5 * tensor_bytes + layer.beta.bytes() + layer.state.bytes()) / bandwidth;
  std::printf("  time      %.0f us\n", seconds * 1e6);
  std::printf(
      "  floor     %.0f us to move its bytes at the %.0f GB/s of a copy: %.0f%% of the time\n",
      floor * 1e6, bandwidth / 1e9, 100 * floor / seconds);

  layer.out.download();
  layer.state.download();
  RelativeError out;
  RelativeError state;
  for (const std::int64_t head : {std::int64_t{0}, layer.heads - 1})
    compare_head(layer, head, out, state);
  const bool right = out.value() < kTolerance && state.value() < kTolerance;
  std::printf(
      "  error     output %.2f%%, state %.2f%% against the float64 recurrence on two heads: %s\n",
      100 * out.value(), 100 * state.value(), right ? "ok" : "WRONG");
  return right;
}

}  // namespace
}  // namespace merganser::demo

int main() {
  try {
    return merganser::demo::run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "merganser demo: %s\n", error.what());
    return 1;
  }
}
