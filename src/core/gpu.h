#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "merganser/context.h"
#include "merganser/export.h"

namespace merganser {

struct DeviceInfo {
  Device device;
  std::string name = "CPU";
  int capability = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
};

// What host logic needs of CUDA, free of its headers. A build without CUDA sees no device.
namespace gpu {

// Zero where there is no driver.
MERGANSER_API int device_count();
MERGANSER_API const DeviceInfo& device_info(int index);

// Whether this build holds portable kernels that the card can load, and those of its own
// generation.
bool has_portable_code(int capability);
bool has_own_code(int capability);

// Makes a device current for a scope. Does nothing for the CPU.
class MERGANSER_API DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible): it is so only without CUDA
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int restore_ = -1;
};

bool is_capturing(const Context& context);
// Within the context's GPU, on its stream.
MERGANSER_API void copy(void* to, const void* from, std::size_t bytes, const Context& context);
// Waits for the stream. Only MERGANSER_CHECK uses it.
std::vector<std::byte> download(std::span<const std::byte> memory, const Context& context);

}  // namespace gpu

inline const DeviceInfo& device_info(Device device) {
  static const DeviceInfo cpu;
  return device.type == DeviceType::cpu ? cpu : gpu::device_info(device.index);
}

}  // namespace merganser
