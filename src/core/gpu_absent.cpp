// Stands in for gpu_cuda.cpp in a build without CUDA.
#include "core/gpu.h"
#include "merganser/error.h"

namespace merganser::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Unsupported("this build of Merganser is for the CPU only (MERGANSER_ARCHS=none)");
}

}  // namespace

int device_count() { return 0; }
std::optional<std::string> driver_problem() { return {}; }
const DeviceInfo& device_info(int /*index*/) { refuse(); }
bool has_portable_code(int /*capability*/) { return false; }
bool has_own_code(int /*capability*/) { return false; }

DeviceGuard::DeviceGuard(Device device) {
  if (device.type != DeviceType::cpu) refuse();
}
DeviceGuard::DeviceGuard(CUctx_st* /*context*/) { refuse(); }
DeviceGuard::~DeviceGuard() = default;

bool is_capturing(const Context& /*context*/) { refuse(); }
void copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, const Context& /*context*/) {
  refuse();
}

std::vector<std::byte> download(std::span<const std::byte> /*memory*/, const Context& /*context*/) {
  refuse();
}

}  // namespace merganser::gpu
