#include "autotune/machine.h"

#include <chrono>
#include <cstring>

namespace merganser::autotune {
namespace {

std::vector<double> by_wall_clock(std::span<const Launch> launches, const Context& /*context*/) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  for (const Launch& launch : launches) {
    const Clock::time_point start = Clock::now();
    launch();
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return times;
}

}  // namespace

Stopwatch stopwatch_for([[maybe_unused]] Device device) {
#ifdef MERGANSER_WITH_SM80
  if (device.type == DeviceType::cuda) return on_gpu::stopwatch();
#endif
  return by_wall_clock;
}

void transfer(void* to, const void* from, std::size_t bytes,
              [[maybe_unused]] const Context& context) {
#ifdef MERGANSER_WITH_SM80
  if (context.device.type == DeviceType::cuda) return on_gpu::transfer(to, from, bytes, context);
#endif
  if (bytes != 0) std::memcpy(to, from, bytes);
}

}  // namespace merganser::autotune
