#include "device/dependent_launch.cuh"
#include "gemm/epilogue/activations.cuh"
#include "moe/layer/sm90/operands.cuh"

namespace merganser::moe_layer {
namespace sm90 {
namespace {

constexpr int kRows = SlotProduct::kRows;
constexpr int kMaxWarps = 8;
constexpr int kDropped = -1;
constexpr int kBadExpert = -2;

// The steps whose loads a warp has in flight.
template <typename Format>
constexpr int kBatch = requires { Format::kFormat; } ? 3 : 4;

// The row of the matrices behind one of the block's. In the first product, those are eight gates
// and then their ups. Rows past the last repeat it.
__device__ int matrix_row(const SlotProduct& p, int row) {
  if (!p.is_first()) return min(static_cast<int>(blockIdx.y) * kRows + row, p.weight.rows - 1);
  const int width = p.weight.rows / 2;
  const int column = min(static_cast<int>(blockIdx.y) * kRows / 2 + row % 8, width - 1);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the first product has a gate
  const auto [gate, up] = matmul::gated_columns(*p.gating, column, width);
  return static_cast<int>(row < 8 ? gate : up);
}

// What a vector's product with a row is multiplied by, and what is added for it.
struct Term {
  float factor;
  float bias;
};

// The Vectors follow it.
struct alignas(uint4) SharedStorage {
  Term terms[kWarpSize][kRows];
  float sums[kMaxWarps][kRows];
};

__device__ Term term_of(const SlotProduct& p, int slot, int expert, int row) {
  if (expert < 0) return {0, expert == kDropped ? 0 : NAN};
  const auto scale = [&](const matmul::Matrix& vector) {
    return quantized::load_scale(vector, {expert, 0, row});
  };
  const float weight = p.weights ? device::load_float(p.weights, slot) : 1;
  const float bias = p.affine.bias ? device::load_float(p.affine.bias, 0, expert, 0, row) : 0;
  return {weight * scale(p.affine.row_scale) * scale(p.affine.column_scale), weight * bias};
}

// By the first 16 lanes of a warp, with the totals of their rows.
template <typename T>
__device__ void store(const SlotProduct& p, float total) {
  const int lane = device::lane_index();
  const int width = p.is_first() ? kRows / 2 : kRows;
  const int column = static_cast<int>(blockIdx.y) * width + lane;
  if (p.is_first()) {
    float up = __shfl_down_sync((1U << kRows) - 1, total, kRows / 2, kRows);
    p.clamp.apply(total, up);
    matmul::with_function<true>(p.activation, [&](auto function) {
      total = function.gate(total).value * function.up(up).value;
    });
  }
  if (lane < width && column < p.weight.rows / (kRows / width))
    *p.out.at<T>(blockIdx.x, column) = T(total);
}

// The warps take the steps of all the block's vectors in turn. Blocks with the same rows run
// together, so slots that share an expert find its weights in L2.
template <typename Format, typename T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    moe_few_slots_kernel(const __grid_constant__ SlotProduct p, const Divisor by_steps,
                         const int steps) {
  auto& shared = device::shared_storage<SharedStorage>();
  auto& [terms, sums] = shared;
  const int lane = device::lane_index();
  const int warp = device::warp_index();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  device::allow_dependent_launch();

  // A lane knows the expert of one vector.
  const int first_slot = static_cast<int>(blockIdx.x) * p.vectors();
  const std::int64_t id =
      lane < p.vectors() ? load_index(p.expert_ids, first_slot + lane) : kDropped;
  const int own_expert = id < 0 ? kDropped : id < p.experts ? static_cast<int>(id) : kBadExpert;
  const auto expert_of = [&](int step) {
    const int expert = __shfl_sync(device::kAllLanes, own_expert, by_steps.quotient(step));
    return step < steps ? expert : kDropped;
  };

  const int rows[] = {matrix_row(p, device::fragment_row(0)),
                      matrix_row(p, device::fragment_row(1))};
  const Vectors<Format, T> vectors(reinterpret_cast<uint4*>(&shared + 1), steps);
  float2 acc{};
  // Every warp has a first round, for the barrier.
#pragma unroll 1
  for (int first = warp; first == warp || first < steps; first += kBatch<Format> * warps) {
    StepWeights<Format, T> weights[kBatch<Format>];
#pragma unroll
    for (int i = 0; i < kBatch<Format>; ++i) {
      const int step = first + i * warps;
      weights[i].load(p, expert_of(step), rows, by_steps.remainder(step));
    }
#pragma unroll 1
    for (int i = kBatch<Format>; i < 2 * kBatch<Format> && first + i * warps < steps; ++i) {
      const int step = first + i * warps;
      weights->prefetch(p, expert_of(step), rows, by_steps.remainder(step));
    }

    if (first == warp) {
#pragma unroll 1
      for (int start = 2 * warp; start < p.vectors(); start += 2 * warps) {
        const int vector = start + lane / kRows;
        const int expert = __shfl_sync(device::kAllLanes, own_expert, vector);
        terms[vector][lane % kRows] =
            term_of(p, first_slot + vector, expert, matrix_row(p, lane % kRows));
      }
      // The second product's weights are on their way while the first still runs.
      device::wait_for_previous_kernel();
      vectors.load(p, by_steps, p.is_first() ? first_slot / p.k : first_slot);
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < kBatch<Format>; ++i) {
      const int step = first + i * warps;
      if (expert_of(step) < 0) continue;
      const float2 product = weights[i].multiply(p, vectors, step);
      const Term* own = terms[by_steps.quotient(step)];
      acc.x += product.x * own[device::fragment_row(0)].factor;
      acc.y += product.y * own[device::fragment_row(1)].factor;
    }
  }

  if (lane % 4 < 2) sums[warp][device::fragment_row(lane % 4)] = lane % 4 == 0 ? acc.x : acc.y;
  __syncthreads();
  if (threadIdx.x >= kRows) return;
  float total = 0;
#pragma unroll 1
  for (int i = 0; i < warps; ++i) total += sums[i][lane];
#pragma unroll 1
  for (int i = 0; i < p.vectors(); ++i) total += terms[i][lane].bias;
  store<T>(p, total);
}

template <typename Format, typename T>
void launch(const SlotProduct& p, int tokens, const Context& context) {
  const int steps = p.vectors() * p.steps();
  const int warps = steps <= kMaxWarps / 2 * kBatch<Format> ? kMaxWarps / 2 : kMaxWarps;
  const device::LaunchShape shape{
      .blocks = dim3(tokens * p.k / p.vectors(), ceil_div(p.weight.rows, kRows)),
      .threads = static_cast<unsigned>(warps * kWarpSize),
      .shared_bytes = sizeof(SharedStorage) + p.shared_bytes()};
  const auto kernel = moe_few_slots_kernel<Format, T>;
  if (p.is_first()) return device::launch(kernel, shape, context, p, Divisor(p.steps()), steps);
  device::launch_dependent(kernel, shape, context, p, Divisor(p.steps()), steps);
}

}  // namespace
}  // namespace sm90

void FewSlots::run(const Context& context) const {
  using namespace sm90;
  for (const SlotProduct& p : products) {
    const auto run_as = [&]<typename Format, typename T>(Format, T) {
      launch<Format, T>(p, tokens, context);
    };
    if (p.storage == Storage::packed) {
      quantized::with_format(p.weight.format, p.in.dtype, run_as);
    } else {
      device::dispatch_16_bit(p.in.dtype, [&]<typename T>(std::type_identity<T>) {
        p.storage == Storage::plain ? run_as(Plain{}, T{}) : run_as(BlockFloat8{}, T{});
      });
    }
  }
}

}  // namespace merganser::moe_layer
