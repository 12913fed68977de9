#include <memory>
#include <type_traits>

#include "autotune/machine.h"
#include "core/cuda_status.h"

namespace merganser::autotune::on_gpu {
namespace {

using gpu::check;
using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, decltype(&cudaEventDestroy)>;

// So long a sweep also lets the host get ahead, whose time to launch then does not count.
constexpr std::size_t kSweptCaches = 4;

cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  return {event, cudaEventDestroy};
}

class EventStopwatch {
 public:
  std::vector<double> operator()(std::span<const Launch> launches, const Context& context) {
    if (zeros_ == nullptr) allocate(context);
    std::vector<Event> events;
    events.reserve(2 * launches.size());
    for (std::size_t i = 0; i < 2 * launches.size(); ++i) events.push_back(make_event());
    const auto record = [&](std::size_t i) {
      check(cudaEventRecord(events[i].get(), stream_of(context)), "recording an event");
    };
    for (std::size_t i = 0; i < launches.size(); ++i) {
      sweep(zeros_.get(), bytes_, context);
      record(2 * i);
      launches[i]();
      record(2 * i + 1);
    }
    check(cudaStreamSynchronize(stream_of(context)), "timing a call's variants");

    std::vector<double> times;
    for (std::size_t i = 0; i < events.size(); i += 2) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events[i].get(), events[i + 1].get()),
            "reading a time");
      times.push_back(1e3 * milliseconds);
    }
    return times;
  }

 private:
  void allocate(const Context& context) {
    int cache_bytes = 0;
    check(cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, context.device.index),
          "reading the size of L2");
    bytes_ = kSweptCaches * cache_bytes;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes_), "allocating the memory with which autotune clears L2");
    zeros_.reset(memory, cudaFree);
    check(cudaMemsetAsync(memory, 0, bytes_, stream_of(context)), "clearing memory");
  }

  std::shared_ptr<void> zeros_;
  std::size_t bytes_ = 0;
};

}  // namespace

Stopwatch stopwatch() { return EventStopwatch(); }

void transfer(void* to, const void* from, std::size_t bytes, const Context& context) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)),
        "copying an operand");
  check(cudaStreamSynchronize(stream_of(context)), "waiting for the stream");
}

}  // namespace merganser::autotune::on_gpu
