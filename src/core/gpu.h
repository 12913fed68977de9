#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "merganser/context.h"
#include "merganser/export.h"

struct CUctx_st;  // NOLINT(readability-identifier-naming): what a CUcontext points to

namespace merganser {

struct DeviceInfo {
  Device device;
  std::string name = "CPU";
  int capability = 0;  // 90 for compute capability 9.0
  int multiprocessors = 0;
};

// What host logic needs of CUDA, free of its headers. A build without CUDA sees no device.
namespace gpu {

// Zero where there is no driver, or none that works.
MERGANSER_API int device_count();
// What is wrong with a driver that is installed, if it is too old or broken.
MERGANSER_API std::optional<std::string> driver_problem();
MERGANSER_API const DeviceInfo& device_info(int index);

// Whether this build holds portable kernels that the card can load, and those of its own
// generation.
bool has_portable_code(int capability);
bool has_own_code(int capability);

// Makes a device current for a scope, and then gives the thread back the CUDA context that it had.
// A context on that device, such as a green one, stays current. Does nothing for the CPU.
class MERGANSER_API DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  explicit DeviceGuard(CUctx_st* context);
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible): it is so only without CUDA
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  std::optional<CUctx_st*> restore_;  // null, if the thread had no context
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
