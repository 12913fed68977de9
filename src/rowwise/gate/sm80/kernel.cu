#include <algorithm>
#include <cstdint>

#include "device/dependent_launch.cuh"
#include "gemm/epilogue/activations.cuh"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/gate/problem.h"
#include "rowwise/gate/quantized.cuh"

// One kernel has the plain result and the quantised ones, so they round the very same numbers.
namespace merganser::rowwise {
namespace {

constexpr int kUsualThreads = 128;

// A row is cut into spans, each of which a row group holds at once. Every span has a group of its
// own, unless the row has one scale. The row's group then makes config.passes, and if that is more
// than one, it computes the row twice.
struct Spans {
  RowConfig config;
  Divisor by_groups;  // of a row
};

struct Place {
  RowIndex at;
  int columns;  // 0 past the last row
  int first_span;

  __device__ Place(const RowShape& shape, const Spans& spans) {
    const unsigned row = spans.by_groups.quotient(blockIdx.x) * blockDim.y + threadIdx.y;
    at = shape.index(row < shape.rows ? row : 0);
    columns = row < shape.rows ? shape.columns : 0;
    first_span = static_cast<int>(spans.by_groups.remainder(blockIdx.x));
  }

  [[nodiscard]] __device__ static int column(const RowConfig& config, int span, int vector) {
    return ((span * config.vectors + vector) * config.threads + threadIdx.x) * kVectorWidth;
  }
};

template <typename Io>
__global__ void __launch_bounds__(kMaxBlockThreads, sizeof(typename Io::Element) == 2 ? 2 : 1)
    gate_kernel(const __grid_constant__ GateProblem p, const __grid_constant__ Spans spans) {
  using Vector = Io::Vector;
  device::join_chain();
  const RowConfig& config = spans.config;
  const Quantized& quantized = p.quantized;
  const Place place(p.shape, spans);
  const auto [outer, head] = place.at;
  RowReduce<Tier::sm80> reduce(config);
  const bool by_rows = !p.out && !quantized.groups;
  Largest of_row;

  // Backwards for the row's scale, and then forwards, starting with what was computed last.
#pragma unroll 1
  for (int step = 1 - config.passes; step < config.passes; ++step) {
    const auto column = [&](int v) {
      return Place::column(config, place.first_span + abs(step), v);
    };
    Vector y[kMaxVectors];
    Vector up[kMaxVectors];
#pragma unroll
    for (int v = 0; v < kMaxVectors; ++v) {
      const int columns = v < config.vectors ? place.columns : 0;
      y[v] = Io::load(p.gate, column(v), columns, outer, head);
      up[v] = Io::load(p.up, column(v), p.up ? columns : 0, outer, head);
    }
    if (p.up) {
      // Each gives zero for the zeros past the row's end.
      matmul::with_function<true>(p.activation, [&]<typename Function>(Function) {
#pragma unroll
        for (int v = 0; v < kMaxVectors; ++v) {
          if (v >= config.vectors) break;
          y[v] = Vector::from([&](int i) {
            return Function::gate(p.clamp.gate(y[v][i])).value *
                   Function::up(p.clamp.up(up[v][i])).value;
          });
        }
      });
    }
#pragma unroll
    for (Vector& vector : y) vector = Io::rounded(vector, p.gate.dtype);

    if (by_rows && step <= 0) {
#pragma unroll
      for (const Vector& vector : y) of_row = of_row + Largest::of(vector);
      if (step < 0) continue;
      of_row = reduce.all_reduce(of_row);
    }
    const QuantizedRow row(quantized, place.at, place.columns);
    if (!p.out && quantized.groups) {
      Largest largest[kMaxVectors];
#pragma unroll
      for (int v = 0; v < kMaxVectors; ++v) largest[v] = Largest::of(y[v]);
      return row.store_groups(y, largest, [&](int v) {
        return v < config.vectors ? column(v) : place.columns + Quantized::kGroup;
      });
    }
    fp8::Quantizer quantizer(0);
    if (by_rows) quantizer = quantized.quantizer(of_row.bits);
#pragma unroll
    for (int v = 0; v < kMaxVectors; ++v) {
      if (v >= config.vectors) break;
      if (p.out) {
        Io::store(y[v], p.out, column(v), place.columns, outer, head);
      } else {
        row.store(y[v], quantizer, column(v));
      }
    }
  }
}

template <typename Io>
__global__ void __launch_bounds__(kUsualThreads)
    gate_backward_kernel(const __grid_constant__ GateBackwardProblem p,
                         const __grid_constant__ Spans spans) {
  using Vector = Io::Vector;
  device::join_chain();
  const Place place(p.shape, spans);
  const int column = Place::column(spans.config, place.first_span, 0);
  const auto load = [&](const Rows& rows) {
    return Io::load(rows, column, place.columns, place.at.outer, place.at.head);
  };
  const Vector gate = load(p.gate);
  const Vector up = load(p.up);
  const Vector gradient = load(p.grad_out);

  Vector grad_gate;
  Vector grad_up;
  matmul::with_function<true>(p.activation, [&]<typename Inner>(Inner) {
    const matmul::Clamped<Inner> function{p.clamp};
    float to_up[kVectorWidth];
    grad_gate = Vector::from([&](int i) {
      const matmul::Dual of_gate = function.gate(gate[i]);
      const matmul::Dual of_up = function.up(up[i]);
      to_up[i] = of_up.pass(gradient[i] * of_gate.value);
      return of_gate.pass(gradient[i] * of_up.value);
    });
    grad_up = Vector::from([&](int i) { return to_up[i]; });
  });
  Io::store(grad_gate, p.grad_gate, column, place.columns, place.at.outer, place.at.head);
  Io::store(grad_up, p.grad_up, column, place.columns, place.at.outer, place.at.head);
}

template <typename Problem>
void launch_spans(void (*kernel)(Problem, Spans), const Problem& p, int most_vectors,
                  bool whole_rows, const Context& context) {
  const int row_vectors = ceil_div(p.shape.columns, kVectorWidth);
  const int needed = ceil_div(row_vectors, most_vectors);
  const int spans = ceil_div(needed, whole_rows ? kMaxBlockThreads : kUsualThreads);
  const int threads = ceil_div(needed, spans);

  RowConfig config{};
  config.threads = threads <= kGroupLanes ? kGroupLanes : ceil_div(threads, kWarpSize) * kWarpSize;
  config.vectors = ceil_div(row_vectors, spans * config.threads);
  config.groups_per_block = config.threads <= kWarpSize ? kUsualThreads / config.threads : 1;
  config.passes = whole_rows ? spans : 1;
  const int groups = whole_rows ? 1 : spans;
  const unsigned blocks = ceil_div<unsigned>(p.shape.rows, config.groups_per_block) * groups;
  device::launch_dependent(
      kernel, {.blocks = blocks, .threads = dim3(config.threads, config.groups_per_block)}, context,
      p, {config, Divisor(groups)});
}

}  // namespace

void gate_on_gpu(const GateProblem& p, const Context& context) {
  if (p.shape.empty()) return;
  const bool whole_rows = !p.out && !p.quantized.groups;
  // Few rows are spread thinly over the card, or over as much of a block as they can use.
  const int row_vectors = ceil_div(p.shape.columns, kVectorWidth);
  const bool few = std::int64_t{p.shape.rows} * row_vectors <=
                   std::int64_t{device_info(context.device).multiprocessors} * kMaxBlockThreads;
  const int least = whole_rows ? std::min(ceil_div(row_vectors, kMaxBlockThreads), kMaxVectors) : 1;
  dispatch_io(p.gate.dtype, are_regular(p.shape.columns, p.gate, p.up, p.out),
              [&]<typename Io>(Io) {
                launch_spans(gate_kernel<Io>, p, few ? least : kMaxVectors, whole_rows, context);
              });
}

void gate_backward_on_gpu(const GateBackwardProblem& p, const Context& context) {
  if (p.shape.empty()) return;
  const bool regular =
      are_regular(p.shape.columns, p.gate, p.up, p.grad_out, p.grad_gate, p.grad_up);
  dispatch_io(p.gate.dtype, regular, [&]<typename Io>(Io) {
    launch_spans(gate_backward_kernel<Io>, p, 1, false, context);
  });
}

}  // namespace merganser::rowwise
