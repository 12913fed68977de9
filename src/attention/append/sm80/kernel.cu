#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/append/slots.cuh"
#include "attention/append/store.cuh"
#include "device/dependent_launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"

namespace merganser::attention::append::sm80 {
namespace {

constexpr int kBytesInFlight = 64;  // of a thread

// A thread block has the keys of so many neighbouring tokens, or their values.
struct Tiling {
  int tokens;
  Divisor by_token[2], by_head[2];  // in vectors, of keys and of values
};

// Half a warp takes each group of a ScaledRow, and the last one's other lanes are idle.
constexpr int kPaddedRow = ceil_div(ScaledRow::kChannels, ScaledRow::kGroup) * ScaledRow::kGroup;

template <typename T, typename Problem>
__global__ void __launch_bounds__(kThreads, 4)
    append_to_cache_kernel(const __grid_constant__ Problem problem,
                           const __grid_constant__ Tiling tiling) {
  constexpr bool kGeneral = std::is_same_v<Problem, GeneralProblem>;
  constexpr int kAtOnce = kBytesInFlight / sizeof(device::Vector<T>);
  device::join_chain();
  const Transfer& transfer = blockIdx.y == 0 ? problem.keys : problem.values;
  const Divisor& by_token = tiling.by_token[blockIdx.y];
  const Divisor& by_head = tiling.by_head[blockIdx.y];
  const int first_token = static_cast<int>(blockIdx.x) * tiling.tokens;
  const Range tokens{first_token, min(first_token + tiling.tokens, problem.all_tokens())};
  const unsigned end = tokens.size() * (problem.heads * transfer.size / kVectorWidth);

  const bool scaled_rows = kGeneral && transfer.has_scaled_rows();

  struct Place {
    unsigned token, head, channel;
  };
  const auto place = [&](unsigned vector) {
    const unsigned within = by_token.remainder(vector);
    return Place{by_token.quotient(vector), by_head.quotient(within),
                 by_head.remainder(within) * kVectorWidth};
  };
  device::Vector<T> vectors[kAtOnce]{};
  const auto load = [&](unsigned first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto [own, head, channel] = place(first + i * kThreads);
      const unsigned token = first_token + own;
      const T* row = transfer.tokens.at<T>(problem.by_tokens.quotient(token),
                                           problem.by_tokens.remainder(token), head);
      const bool idle = scaled_rows && channel >= ScaledRow::kChannels;
      device::load_aligned_if<device::Reuse::none>(first + i * kThreads < end && !idle, vectors[i],
                                                   row + channel);
    }
  };

  // The first loads are on their way while the slots are found.
  unsigned first = threadIdx.x;
  load(first);
  auto& slots = device::shared_storage<Slots>();
  auto& mapped = device::shared_storage<MappedSlots>();
  bool is_mapped = false;
  float scale;
  if constexpr (kGeneral) {
    is_mapped = static_cast<bool>(problem.mapping.slots);
    scale = problem.scales[blockIdx.y].value();
    if (is_mapped) {
      mapped.find(problem.mapping, tokens);
    } else if (!slots.find(problem, tokens)) {
      scale = NAN;
    }
  } else {
    scale = slots.find(problem, tokens) ? transfer.scale : NAN;
  }
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads >= end) return;
      const auto [own, head, channel] = place(first + i * kThreads);
      if (const Slot slot = is_mapped ? mapped[own] : slots[own]; slot.page >= 0) {
        if (scaled_rows) {
          store_in_scaled_row(vectors[i], scale,
                              transfer.cache.at<std::uint8_t>(slot.page, slot.offset), channel);
        } else {
          store(vectors[i], scale, transfer.cache,
                transfer.cache.offset(slot.page, slot.offset, head) + channel);
        }
      }
    }
    first += kAtOnce * kThreads;
    if (first >= end) return;
    load(first);
  }
}

// Small calls are spread over the card. In large ones, a block moves at least a vector for each
// run that it looks at.
Tiling tiling_for(const GeneralProblem& problem, int multiprocessors) {
  constexpr std::int64_t kUsualVectors = 8 * kThreads;
  const int keys = problem.keys.size / kVectorWidth;
  const int values = problem.values.size / kVectorWidth;
  const std::int64_t of_token = std::max(problem.heads * std::max(keys, values), 1);
  const std::int64_t spread = of_token * problem.all_tokens() / (2 * multiprocessors);
  const std::int64_t vectors = std::max<std::int64_t>(
      std::clamp<std::int64_t>(spread, kThreads, kUsualVectors),
      problem.mapping.slots ? MappedSlots::least_vectors(problem.mapping) : problem.listed_runs());
  return {.tokens = static_cast<int>(std::clamp<std::int64_t>(vectors / of_token, 1, kMostTokens)),
          .by_token = {Divisor(problem.heads * keys), Divisor(problem.heads * values)},
          .by_head = {Divisor(keys), Divisor(values)}};
}

}  // namespace

void run(const GeneralProblem& given, const Context& context) {
  if (given.empty()) return;
  GeneralProblem problem = given;
  if (problem.keys.has_scaled_rows()) problem.keys.size = kPaddedRow;
  const Tiling tiling = tiling_for(problem, device_info(context.device).multiprocessors);
  const device::LaunchShape shape{.blocks = dim3(ceil_div(problem.all_tokens(), tiling.tokens),
                                                 problem.values.size > 0 ? 2 : 1),
                                  .threads = kThreads,
                                  .shared_bytes = std::max(sizeof(Slots), sizeof(MappedSlots))};
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    if (problem.is_plain())
      return device::launch_dependent(append_to_cache_kernel<T, AppendProblem>, shape, context,
                                      problem, tiling);
    device::launch_dependent(append_to_cache_kernel<T, GeneralProblem>, shape, context, problem,
                             tiling);
  };
  if (problem.keys.tokens.dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(problem.keys.tokens.dtype, launch);
}

}  // namespace merganser::attention::append::sm80
