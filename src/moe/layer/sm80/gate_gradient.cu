// A warp takes a slot, so that the sum for its weight's gradient needs only shuffles.
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "gemm/epilogue/activations.cuh"
#include "moe/layer/gate_gradient.h"
#include "moe/routing/lane_slice.cuh"

namespace merganser::moe_layer {
namespace {

constexpr int kWarps = 4;

// Takes the columns from `first` on that a warp moves at a time, and adds to this lane's `dot`.
template <typename Piece>
__device__ void differentiate_span(const GateGradient& p, int row, int first, float weight,
                                   float& dot) {
  const auto row_of = [&](const View<2>& optional) { return optional ? row : -1; };
  Piece gate;
  Piece up;
  Piece g;
  gate.load(p.gate, row, first, p.width);
  up.load(p.up, row_of(p.up), first, p.width);
  g.load(p.g, row_of(p.g), first, p.width);

  float hidden[Piece::kWidth];
  float grad_gate[Piece::kWidth];
  float grad_up[Piece::kWidth];
  matmul::with_gated_function(p.activation, p.clamp, [&](auto function) {
#pragma unroll
    for (int i = 0; i < Piece::kWidth; ++i) {
      const matmul::Dual of_gate = function.gate(gate[i]);
      const matmul::Dual of_up = function.up(p.up ? up[i] : 1);
      hidden[i] = of_gate.value * of_up.value;
      grad_gate[i] = of_gate.pass(weight * g[i] * of_up.value);
      grad_up[i] = of_up.pass(weight * g[i] * of_gate.value);
    }
  });
#pragma unroll
  for (int i = 0; i < Piece::kWidth; ++i) dot += g[i] * hidden[i];

  const auto store = [&](const View<2>& to, auto element) {
    Piece::store(element, to, row_of(to), first, p.width);
  };
  store(p.grad_gate, [&](int i) { return grad_gate[i]; });
  store(p.grad_up, [&](int i) { return grad_up[i]; });
  store(p.weighted_hidden, [&](int i) { return weight * hidden[i]; });
}

template <typename Piece>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    moe_gate_gradient_kernel(const __grid_constant__ GateGradient p) {
  const int slot = static_cast<int>(blockIdx.x) * kWarps + device::warp_index();
  if (slot >= p.slots) return;
  const int row = p.row_of_slot ? routing::named_row(p.slots, p.row_of_slot, slot) : slot;
  const float weight = p.weights ? device::load_float(p.weights, slot) : 1;
  float dot = routing::empty_sum(row);
#pragma unroll 1
  for (int first = 0; row >= 0 && first < p.width; first += Piece::kSpan)
    differentiate_span<Piece>(p, row, first, weight, dot);
  dot = device::warp_sum(dot);
  if (p.grad_weights && device::lane_index() == 0) device::store_float(dot, p.grad_weights, slot);
}

}  // namespace

void GateGradient::launch(const Context& context) const {
  if (slots == 0) return;
  routing::dispatch_slice(gate.dtype, width, {gate, up, g, grad_gate, grad_up, weighted_hidden},
                          [&]<typename Piece>(std::type_identity<Piece>) {
                            device::launch(moe_gate_gradient_kernel<Piece>,
                                           {dim3(ceil_div(slots, kWarps)), kWarps * kWarpSize},
                                           context, *this);
                          });
}

}  // namespace merganser::moe_layer
