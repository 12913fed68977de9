#include <cstdint>
#include <map>

#include "core/driver.h"
#include "core/gpu.h"
#include "device/cluster_limit.h"

namespace merganser::device {

int max_cluster_blocks([[maybe_unused]] const Context& context) {
#ifdef MERGANSER_WITH_SM90
  // Some questions about a stream end its capture, and a capture is in no hurry.
  if (gpu::is_capturing(context)) return detail::query_max_cluster_blocks(context);

  CUcontext owner = gpu::driver::context_of_stream(context);
  const std::uint64_t id = gpu::driver::id_of(owner);
  thread_local std::map<std::uint64_t, int> limits;
  if (const auto found = limits.find(id); found != limits.end()) return found->second;

  const gpu::DeviceGuard guard(owner);
  return limits[id] = detail::query_max_cluster_blocks(context);
#else
  return kSureClusterBlocks;
#endif
}

}  // namespace merganser::device
