#include "demo/machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <vector>

#ifdef MERGANSER_WITH_SM80
#include <cuda_runtime_api.h>
#endif

namespace merganser::demo {
namespace {

#ifdef MERGANSER_WITH_SM80
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

void finish([[maybe_unused]] Device device) {
#ifdef MERGANSER_WITH_SM80
  if (device.type == DeviceType::cuda) check(cudaDeviceSynchronize());
#endif
}

}  // namespace

std::shared_ptr<void> allocate([[maybe_unused]] Device device, std::size_t bytes) {
#ifdef MERGANSER_WITH_SM80
  if (device.type == DeviceType::cuda) {
    void* memory = nullptr;
    check(cudaSetDevice(device.index));
    check(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }
#endif
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

void copy([[maybe_unused]] Device device, void* to, const void* from, std::size_t bytes) {
#ifdef MERGANSER_WITH_SM80
  if (device.type == DeviceType::cuda) return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  std::memcpy(to, from, bytes);
}

double median_seconds(Device device, const std::function<void()>& work) {
  // A GPU gets several calls in a row, which hides the time to launch and to wait.
  const int calls = device.type == DeviceType::cuda ? 20 : 1;
  std::vector<double> seconds;
  for (int round = 0; round < 5; ++round) {
    finish(device);
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    finish(device);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count() / calls);
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace merganser::demo
