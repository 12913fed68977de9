// A thread takes a few channels of one row: it reads their state, slides over the row's tokens, and
// writes the state back.
#include <algorithm>

#include "delta/common/ragged.cuh"
#include "delta/common/slot_faults.cuh"
#include "delta/convolution/sm80/filter.cuh"
#include "device/launch.cuh"

namespace merganser::delta::convolution {
namespace {

using namespace sm80;

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 4;
constexpr int kMaxBlocksAlongY = 65535;

// Vectors take an eighth of the loads that a state of any dtype and stride does.
template <typename T, int kChannels>
__device__ Window<kChannels> load_history(const DecodeProblem& p, const View<3>& states,
                                          const Sequence& sequence, int channel, bool vectorized) {
  if (!vectorized) [[unlikely]]
    return Window<kChannels>::of_state(states, sequence, p, channel);
  Window<kChannels> window;
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int column = max(i + p.taps - kMaxTaps, 0);  // The filter skips taps that it lacks.
    window.entries[i] =
        load_vector<kChannels>(states.at<T>(sequence.slot, column, channel)).floats();
  }
  return window;
}

// Rows lie along x, and channels along y and then z. Ragged rows have one kernel for both kinds of
// step.
template <typename T, int kChannels, bool kSpeculative, typename Problem>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    conv_decode_kernel(const __grid_constant__ ScannedTable table, bool state_vectorized,
                       const __grid_constant__ Problem p) {
  constexpr bool kRagged = kIsRagged<Problem>;
  __shared__ TableScan<kThreads> scan;
  const int row = blockIdx.x;
  const int first_channel = (blockIdx.z * gridDim.y + blockIdx.y) * kThreads * kChannels;
  // A thread with no channels of its own stays for the scan, and stores nothing.
  const bool has_channels = first_channel + threadIdx.x * kChannels < p.channels;
  const int channel = has_channels ? first_channel + threadIdx.x * kChannels : 0;
  const auto own_part = [&] {
    return Interval{first_channel, min(first_channel + kThreads * kChannels, p.channels)};
  };
  bool speculative = kSpeculative;
  RowSpan span{row, 0};
  // A dense row's stays among the parameters, where it holds no register.
  const auto length = [&] { return kRagged ? span.length : p.tokens; };
  if constexpr (kRagged) {
    const auto fill = [&](int token, float value) {
      Floats<kChannels> values;
#pragma unroll
      for (float& each : values.values) each = value;
      if (has_channels) store_vector(values, p.out.template at<T>(0, token, channel));
    };
    if (!begin_row(p, row, own_part(), fill)) return;
    span = p.span(row);
    speculative = p.speculative;
  }

  // The indices, the first token and the filter load together. Only the state has to wait for them.
  const T* x = p.x.template at<T>(span.origin, 0, channel);
  ChannelVector<T, kChannels> next = load_vector<kChannels>(x);
  const Sequence sequence = p.sequence(row, {span.origin, length()});
  const Accepted accepted = speculative ? p.slots.last_accepted(row) : Accepted{};
  const Filter<kChannels> filter(p, channel);

  T* out = p.out.template at<T>(span.origin, 0, channel);
  if (sequence.is_padding()) {
#pragma unroll 1
    for (int position = 0; position < length() && has_channels; ++position, out += p.out.stride[1])
      store_vector(Floats<kChannels>{}, out);
    return;
  }
  scan.start(table, {row, own_part(), sequence.slot, accepted.in_range});
  if (has_channels) {
    auto window = load_history<T, kChannels>(p, p.states_from(accepted.column), sequence, channel,
                                             state_vectorized);
#pragma unroll 1
    for (int position = 0; position < length(); ++position, out += p.out.stride[1]) {
      const Floats<kChannels> token = next.floats();
      if (position + 1 < length()) next = load_vector<kChannels>(x += p.x.stride[1]);
      store_vector(filter.output(window, token), out);
      window.push(token);
      if (speculative) window.store_state(p.states_from(position), sequence, p, channel);
    }
    if (!speculative) window.store_state(p.initial_state, sequence, p, channel);
  }
  scan.finish(table, p);
}

template <typename T, int kChannels, typename Problem>
auto kernel_for(const Problem& p) {
  if constexpr (!kIsRagged<Problem>) {
    if (p.speculative) return conv_decode_kernel<T, kChannels, true, Problem>;
  }
  return conv_decode_kernel<T, kChannels, false, Problem>;
}

template <typename Problem>
void launch_rows(const Problem& p, const Context& context) {
  // In a pool that keeps each channel's tokens together, lanes do better one channel apart.
  const bool vectorized = can_vectorize(p.channels, p.x, p.out) && p.initial_state.stride[2] == 1;
  const bool state_vectorized = vectorized && p.initial_state.dtype == p.x.dtype &&
                                p.initial_state.rows_aligned(kVectorBytes);
  const ScannedTable table(p.slots);
  dispatch_vector(p.x.dtype, vectorized, [&]<typename T, int kChannels>() {
    const int blocks_per_row = ceil_div(p.channels, kThreads * kChannels);
    const int along_y = std::min(blocks_per_row, kMaxBlocksAlongY);
    device::launch(kernel_for<T, kChannels>(p),
                   {.blocks = dim3(grid_rows(p), along_y, ceil_div(blocks_per_row, along_y)),
                    .threads = dim3(kThreads)},
                   context, table, state_vectorized, p);
  });
  if (table.needs_second_kernel) launch_slot_faults(p, context);
}

}  // namespace

void run_sm80(const Ragged<DecodeProblem>& p, const Context& context) {
  if (p.empty()) return;
  if (p.packing.packed) return launch_rows(p, context);
  launch_rows<DecodeProblem>(p, context);
}

}  // namespace merganser::delta::convolution
