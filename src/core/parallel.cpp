#include "core/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace merganser {
namespace {

constexpr double kCostWorthAThread = 1e6;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

void parallel_for(std::int64_t count, double cost, const std::function<void(std::int64_t)>& body) {
  if (cost < 2 * kCostWorthAThread) {
    for (std::int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::atomic<std::int64_t> next = 0;
  const auto work = [&] {
    for (std::int64_t i = next++; i < count; i = next++) body(i);
  };
  const auto threads = std::min<std::int64_t>(
      {count, usable_cores(), static_cast<std::int64_t>(cost / kCostWorthAThread)});
  std::vector<std::future<void>> helpers;
  for (std::int64_t i = 1; i < threads; ++i)
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace merganser
