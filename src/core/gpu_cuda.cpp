#include <algorithm>
#include <utility>

#include "core/cuda_status.h"
#include "core/driver.h"
#include "core/gpu.h"
#include "core/registry.h"
#include "core/text.h"
#include "merganser/error.h"

namespace merganser::gpu {
namespace {

std::vector<DeviceInfo> find_devices() {
  if (const auto problem = driver_problem()) throw CudaError(*problem);
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for devices");
  std::vector<DeviceInfo> devices;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a device's properties");
    devices.push_back({.device = Device::cuda(index),
                       .name = properties.name,
                       .capability = properties.major * 10 + properties.minor,
                       .multiprocessors = properties.multiProcessorCount});
  }
  return devices;
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed too.
  throw CudaError(concat("CUDA failed while ", action, ": ", cudaGetErrorString(status)));
}

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

const DeviceInfo& device_info(int index) {
  static const std::vector<DeviceInfo> devices = find_devices();
  if (index < 0 || std::cmp_greater_equal(index, devices.size())) {
    throw InvalidArgument(concat("no device cuda:", index, "; there are ", devices.size()));
  }
  return devices[index];
}

bool has_portable_code(int capability) {
  return std::ranges::any_of(build_info().capabilities, [&](int built) {
    // Machine code serves later cards of its generation, and the sm_80 build carries PTX too.
    return built <= capability && (built / 10 == capability / 10 || built == 80);
  });
}

bool has_own_code(int capability) {
  return std::ranges::any_of(build_info().capabilities,
                             [&](int built) { return built / 10 == capability / 10; });
}

DeviceGuard::DeviceGuard(Device device) {
  if (device.type == DeviceType::cpu) return;
  CUcontext previous = driver::current_context();
  int current = 0;
  if (previous != nullptr) {
    check(cudaGetDevice(&current), "reading the current device");
    if (current == device.index) return;
  }
  check(cudaSetDevice(device.index), "selecting the device");
  // A thread without a context counts as being on device 0, so it may keep that one's.
  if (current != device.index) restore_ = previous;
}

DeviceGuard::DeviceGuard(CUcontext context) : restore_(driver::current_context()) {
  check(static_cast<cudaError_t>(driver::set_current_context(context)), "selecting a context");
}

// Not by cudaSetDevice, which would create that device's primary context and select it.
DeviceGuard::~DeviceGuard() {
  if (restore_) driver::set_current_context(*restore_);
}

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status),
        "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy(void* to, const void* from, std::size_t bytes, const Context& context) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(context.stream)),
        "copying on the device");
}

std::vector<std::byte> download(std::span<const std::byte> memory, const Context& context) {
  auto* stream = static_cast<cudaStream_t>(context.stream);
  std::vector<std::byte> bytes(memory.size());
  check(cudaMemcpyAsync(bytes.data(), memory.data(), bytes.size(), cudaMemcpyDeviceToHost, stream),
        "copying to the host");
  check(cudaStreamSynchronize(stream), "waiting for the stream");
  return bytes;
}

}  // namespace merganser::gpu
