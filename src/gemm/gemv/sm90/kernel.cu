#include "device/dependent_launch.cuh"
#include "gemm/epilogue/activations.cuh"
#include "gemm/gemv/sm90/slots.cuh"
#include "gemm/gemv/sm90/weights.cuh"

namespace merganser::matmul::gemv {
namespace sm90 {
namespace {

struct Parameters {
  Gemv gemv;
  Config config;
  bool has_affine;
  Divisor by_steps, by_splits, by_terms, by_repeats, by_token, by_group_size;
};

// What Config::shared_bytes counts follows it.
struct alignas(uint4) SharedStorage {
  unsigned matches[kWarpSize];
  int slots[kWarpSize];  // of each vector
};

// The first of a lane's two rows of the matrix in each tile. Concatenated gates make a tile of
// eight gates and then their ups. Pairs of rows past the last repeat it.
class LaneRows {
 public:
  __device__ explicit LaneRows(const Gemv& p) {
    const bool halves = p.gating == GateLayout::concat;
    const int width = halves ? p.weight.rows / 2 : p.weight.rows;
    const int row = 2 * device::fragment_row(0);
    stride_ = halves ? kTileRows / 2 : kTileRows;
    const int half_start = row >= stride_ ? width : 0;
    first_ = half_start + (row & (stride_ - 1));
    last_ = half_start + width - 2;
    device::pin(first_, last_);
  }

  __device__ unsigned operator[](int tile) const { return min(first_ + tile * stride_, last_); }

 private:
  int first_;
  int last_;
  int stride_;
};

// Applies the activation to one column of a tile, whose row r has the sum total(r).
template <typename Total>
__device__ __forceinline__ void store(const Gemv& p, int row, int tile, int column, Total total) {
  const int width = p.gating ? kTileRows / 2 : kTileRows;
  const int columns = p.gating ? p.weight.rows / 2 : p.weight.rows;
  const int own = tile * width + column;
  if (column >= width || own >= columns) return;
  const auto places = [&](int one, int count) {
    return p.gating ? gated_columns(*p.gating, one, count) : GatedColumns{one, one};
  };
  float gate = total(places(column, width).gate);
  float up = p.gating ? total(places(column, width).up) : 1;
  if (p.pre_activation) {
    if (p.clamp) p.clamp.round_away(gate, up);
    device::store_float(gate, p.pre_activation, row, places(own, columns).gate);
    if (p.gating) device::store_float(up, p.pre_activation, row, places(own, columns).up);
  }
  if (p.activation != Activation::identity || p.gating) {
    p.clamp.apply(gate, up);
    with_function<true>(p.activation, [&](auto function) {
      gate = function.gate(gate).value * function.up(up).value;
    });
  }
  device::store_float(gate, p.out, row, own);
}

// Blocks with the same rows run together, so that those which share a matrix meet in L2.
template <typename Format, typename T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    gemv_kernel(const __grid_constant__ Parameters parameters) {
  const auto& [p, c, has_affine, by_steps, by_splits, by_terms, by_repeats, by_token,
               by_group_size] = parameters;
  auto& shared = device::shared_storage<SharedStorage>();
  const int lane = device::lane_index();
  const int warp = device::warp_index();
  const int split = by_splits.remainder(warp);
  const int term = by_terms.remainder(by_splits.quotient(warp));
  const int first_tile = static_cast<int>(blockIdx.y) * c.tiles;
  const int end_tile = min(first_tile + c.tiles, ceil_div(p.weight.rows, kTileRows));

  // The next kernel takes what came before this one as written, so it must start after the wait.
  if (!p.follows_gemv) device::wait_for_previous_kernel();
  device::allow_dependent_launch();
  const int first_slot = static_cast<int>(blockIdx.x) * c.terms;
  const Slot slot(p, by_token, first_slot + term);
  const int expert = device::uniform(slot.expert());
  const BlockSlots slots =
      p.expert_ids && c.width > 1
          ? BlockSlots::sharing(p, by_token, first_slot, expert, c.width, shared.matches)
          : BlockSlots::from(first_slot, c.vectors());
  if (slots.count == 0) return;
  if (warp == 0) shared.slots[lane] = slots.own;

  const Vectors<Format, T> vectors(reinterpret_cast<uint4*>(&shared + 1), c, by_steps, slots.count);
  const LaneRows rows(p);
  StepWeights<Format, T> weights(p, expert);
  int tile = first_tile + static_cast<int>(by_terms.quotient(by_splits.quotient(warp)));
  int step = split;
  const auto load = [&] {
    if (tile < end_tile && expert >= 0) weights.load(by_group_size, {rows[tile], step});
  };
  const auto entry = [&](int of_tile, int half) {
    return quantized::Index{expert, 0, static_cast<int>(rows[of_tile]) + half};
  };
  // The vectors would queue behind the weights, so they go first if they can.
  if (!p.follows_gemv) vectors.request(p, by_repeats.quotient(slots.own));
  load();
  if (has_affine && expert >= 0) {
    for (const Matrix* vector : {&p.affine.bias, &p.affine.column_scale})
      device::prefetch_to_l2(entry(tile, 0).in(*vector), bool{*vector});
  }
  // A dropped slot's weight may be anything.
  const float factor = expert >= 0 ? slot.weight() : 0;
  if (p.follows_gemv) {
    device::wait_for_previous_kernel();
    vectors.request(p, slots.own);
  }
  vectors.wait();

  // Columns of the MMA that have no vector repeat the last.
  const int columns = min(slots.count, c.width);
  const auto vector = [&](int column) { return term + min(column, columns - 1); };
  const auto sums = [&](int of_tile, int part, int column) {
    return reinterpret_cast<float2*>(vectors.end()) +
           (((of_tile - first_tile) * c.parts() + part) * c.width + column) * (kTileRows / 2);
  };
  device::AccFragment acc{};
#pragma unroll 1
  while (tile < end_tile) {
    if (expert >= 0) {
      weights.multiply(acc, vectors, vector(device::fragment_row(0)),
                       {vector(device::fragment_column(0)), vector(device::fragment_column(1))},
                       step);
    }
    const int done = tile;
    step += c.splits;
    if (step >= c.steps) {
      step = split;
      tile += c.teams;
    }
    load();
    if (tile == done) continue;

    const float common = factor * quantized::kSumFactor<Format>;
    float scales[] = {common, common};
    float biases[2]{};
    if (expert == kBadExpert) biases[0] = biases[1] = NAN;
    if (has_affine && expert >= 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales[half] *= quantized::load_scale(p.affine.column_scale, entry(done, half));
        if (p.affine.bias && split == 0)
          biases[half] = factor * quantized::load_real(p.affine.bias, entry(done, half));
      }
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      if (const int column = device::fragment_column(slot); column < columns) {
        sums(done, term * c.splits + split, column)[device::fragment_row(0)] = {
            fmaf(acc(0, slot), scales[0], biases[0]), fmaf(acc(1, slot), scales[1], biases[1])};
      }
    }
    acc = {};
  }

  __syncthreads();
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < (end_tile - first_tile) * columns * kTileRows;
       i += blockDim.x) {
    const int column = i / kTileRows % columns;
    const int own = first_tile + i / kTileRows / columns;
    store(p, by_terms.quotient(shared.slots[column]), own, i % kTileRows, [&](int row) {
      float total = 0;
#pragma unroll 4
      for (int part = 0; part < c.parts(); ++part) total += (&sums(own, part, column)->x)[row];
      return total;
    });
  }
}

}  // namespace
}  // namespace sm90

void run(const Gemv& p, const Context& context) {
  using namespace sm90;
  const Config c = choose_config(p, device_info(context.device).multiprocessors);
  const device::LaunchShape shape{
      .blocks = dim3(p.expert_ids ? p.slots / p.terms : 1, ceil_div(tiles_of(p), c.tiles)),
      .threads = static_cast<unsigned>(c.warps() * kWarpSize),
      .shared_bytes = sizeof(SharedStorage) + c.shared_bytes()};
  const auto launch = [&]<typename Format, typename T>(Format, T) {
    device::launch_dependent(
        gemv_kernel<Format, T>, shape, context,
        {p, c, !p.affine.is_identity(), Divisor(c.steps), Divisor(c.splits), Divisor(c.terms),
         Divisor(p.repeats), Divisor(p.repeats * p.terms), Divisor(p.weight.group_size)});
  };
  if (p.storage == Storage::packed)
    return quantized::with_format(p.weight.format, p.in.dtype, launch);
  device::dispatch_16_bit(p.in.dtype, [&]<typename T>(std::type_identity<T>) {
    p.storage == Storage::plain ? launch(Plain{}, T{}) : launch(BlockFloat8{}, T{});
  });
}

}  // namespace merganser::matmul::gemv
