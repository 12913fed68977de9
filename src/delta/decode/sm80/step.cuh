#pragma once

#include "core/divisor.h"
#include "delta/common/ragged.cuh"
#include "delta/common/slot_faults.cuh"
#include "delta/decode/sm80/convolution.cuh"
#include "delta/decode/sm80/recurrence.cuh"
#include "device/dependent_launch.cuh"

// The fused step. A block takes whole heads of one row, as the norm needs, and one thread of the
// grid writes each channel of the convolution's history.
namespace merganser::delta::decode {
namespace {

using namespace device;
using namespace sm80;

constexpr int kSize = kMaxStepHeadSize;
constexpr int kAnyGroup = 0;

// A block takes a key head, and the kGroup value heads that share it one after another.
template <int kGroup>
struct HeadsInTurn {
  static constexpr int kHeads = kGroup;  // of a block

  static int cluster_blocks(int /*group*/) { return 1; }
  // Among all rows.
  __device__ static unsigned key_head() { return blockIdx.x; }
  __device__ static int first_head(int key_head, int group) {
    return key_head * (kGroup == kAnyGroup ? group : kGroup);
  }
  // Of several blocks that read a history, one saves it, once all have read. By every warp.
  __device__ static bool saves_keys() { return true; }
  __device__ static void wait_for_readers() {}
};

// What each kSize threads of a block fetch for a token.
enum Part : std::uint8_t { kGates, kQueries, kKeys, kValues };

struct Operands {
  Divisor key_heads;
  int group;  // value heads for each key head
  ScannedTable table;
  Pool pool;
  StepConvolution convolution;
  GateOperands gates;
  Strided<4> norm_gate;
  Strided<1> norm_weight;
  Strided<4> out;
};

// The weight of a normalised output, times its gate's activation.
class RawOutputGate {
 public:
  __device__ RawOutputGate(const Operands& in, int row, int token, int head, int value, bool wanted)
      : gate_(in.norm_gate.load_if(wanted, row, token, head, value)),
        weight_(in.norm_weight.load_if(wanted, value)) {}

  [[nodiscard]] __device__ float activate(const Operands& in, GateActivation activation) const {
    const float gate = in.norm_gate.to_float(gate_);
    return in.norm_weight.to_float(weight_) * sigmoid(gate) *
           (activation == GateActivation::silu ? gate : 1.0F);
  }

 private:
  Bits gate_, weight_;
};

// Between a head's convolution and its recurrence, and for the norm's sum.
struct HeadStorage {
  float convolved[3][kSize];
  float squares[kSize / kWarpSize];
  // Spilled here during the recurrence, which needs the registers. The compiler would keep each
  // address of the state's loads for its stores, if it could tell that slot and head are the same.
  float output_gate[kSize];
  std::int64_t slot;
  int head;

  [[nodiscard]] __device__ float& of(int part, int channel) {
    return convolved[part - kQueries][channel];
  }

  // All threads of the block call it, and the first kSize bring the values.
  [[nodiscard]] __device__ float sum_of_squares(float value) {
    const float part = warp_sum(value * value);
    if (threadIdx.x < kSize && lane_index() == 0) squares[threadIdx.x / kWarpSize] = part;
    __syncthreads();
    return (squares[0] + squares[1]) + (squares[2] + squares[3]);
  }
};

template <typename Tile>
struct Shared {
  Staging<Tile> staging;
  Recurrence<Tile> recurrence;
  HeadStorage head_storage;
  TableScan<Tile::kThreads> scan;
};

// The tuned kernels take one token with no num_accepted, whole tiles and a known number of heads.
// With no loop and no edges, two blocks fit on a multiprocessor.
template <typename Tile, typename Heads, typename Problem>
__global__ __launch_bounds__(Tile::kThreads, Tile::kWhole ? 2 : 1) void delta_step_kernel(
    const __grid_constant__ Operands in, const __grid_constant__ Problem p) {
  constexpr bool kRagged = kIsRagged<Problem>;
  static_assert(Tile::kThreads == 4 * kSize && Tile::kWhole == (Heads::kHeads != kAnyGroup));
  auto& [staging, recurrence, head_storage, scan] = shared_storage<Shared<Tile>>();
  // Any sooner, the next kernel's blocks would crowd in beside these.
  wait_for_previous_kernel();
  allow_dependent_launch();
  const int row = in.key_heads.quotient(Heads::key_head());
  const int key_head = in.key_heads.remainder(Heads::key_head());
  const int first_head = Heads::first_head(key_head, in.group);
  const int group = Tile::kWhole ? Heads::kHeads : in.group;  // this block's part of it
  const Interval heads{first_head, first_head + group};
  const int part = threadIdx.x / kSize;
  const int i = threadIdx.x % kSize;
  const bool has_key = Tile::kWhole || i < in.pool.key_size;
  const bool has_value = Tile::kWhole || i < in.pool.value_size;
  const bool writes_output = part == kGates && has_value;
  if constexpr (kRagged) {
    const auto fill = [&](int token, float value) {
#pragma unroll 1
      for (int member = 0; member < group; ++member)
        in.out.store_if(writes_output, value, 0, token, first_head + member, i);
    };
    if (!begin_row(p, row, heads, fill)) return;
  }
  const RowSpan span = p.span(row);
  const int tokens = Tile::kWhole ? 1 : span.length;

  const Accepted accepted = Tile::kWhole ? Accepted{} : p.slots.last_accepted(row);
  const StepConvolution::History history{.slot = p.slots.slot(row),
                                         .first_column = accepted.column,
                                         .keeps_drafts = !Tile::kWhole && p.is_speculative()};
  const std::int64_t slot =
      accepted.column == 0 ? history.slot : p.slots.slot(row, accepted.column);
  if (slot == kNoSlot || history.slot == kNoSlot) {
#pragma unroll 1
    for (int member = 0; member < group && writes_output; ++member)
      zero_output(in.out, span.origin, tokens, first_head + member, i);
    return;
  }

  staging.start(in.pool, slot, first_head);
  scan.start(in.table, {row, heads, static_cast<int>(slot), accepted.in_range});
  constexpr int kUnrolledHeads = Tile::kWhole ? Heads::kHeads : 1;
#pragma unroll kUnrolledHeads
  for (int member = 0; member < group; ++member) {
    const int head = first_head + member;
    const bool is_last_head = member + 1 == group;
    Tile state;

#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      Gates gates{};
      if (part == kGates) {
        const RawGates raw(in.gates, span.origin, token, head, i, has_key);
        const RawOutputGate raw_output(in, span.origin, token, head, i, has_value);
        gates = raw.activate(in.gates, p);
        head_storage.output_gate[i] = raw_output.activate(in, p.gate_activation);
        if (i == 0) {
          head_storage.slot = Tile::kWhole ? slot
                              : kRagged    ? p.slot_uses().destination(row, token, slot)
                                           : p.slots.destination(row, token, slot);
          head_storage.head = head;
        }
        Heads::wait_for_readers();
      } else if (part == kValues || member == 0 || tokens > 1) {  // A lone token's q and k stay.
        const int first = part == kValues
                              ? p.first_v() + head * p.value_size
                              : (part == kKeys ? p.first_k() : 0) + key_head * p.key_size;
        const StepConvolution::Element element{part == kValues ? has_value : has_key, history,
                                               token, first + i};
        StepConvolution::Window window;
        head_storage.of(part, i) = in.convolution.activate(element, span.origin, window);
        Heads::wait_for_readers();
        const bool saves =
            part == kValues || (Heads::saves_keys() && (tokens == 1 || is_last_head));
        in.convolution.save(saves, element, tokens, window);
      }
      if (token == 0) staging.finish(state, in.pool, slot, head);
      __syncthreads();
      if (token == 0 && !is_last_head) staging.start(in.pool, slot, head + 1);

      const Channel channel{.q = head_storage.of(kQueries, i),
                            .k = head_storage.of(kKeys, i),
                            .v = head_storage.of(kValues, i),
                            .gates = gates};
      const float out = recurrence.advance(state, channel, p);
      if (Tile::kWhole || head_storage.slot != kNoSlot)
        state.store(in.pool, head_storage.slot, head_storage.head, 0);
      const float mean_square = head_storage.sum_of_squares(out) * fast_reciprocal(p.value_size);
      if (writes_output) {
        const float gated = out * rsqrtf(mean_square + p.eps) * head_storage.output_gate[i];
        in.out.store_if(true, gated, span.origin, token, head, i);
      }
    }
  }
  scan.finish(in.table, p);
}

template <typename Stored, StateLayout kLayout, typename Heads, typename Problem>
void launch_heads(const Problem& p, const Context& context) {
  using Tile = StateTile<Stored, kLayout, kSize, kSize, Heads::kHeads != kAnyGroup>;
  const Operands operands{.key_heads = Divisor(p.key_heads),
                          .group = p.heads / p.key_heads,
                          .table = ScannedTable(p.slots),
                          .pool = Pool(p),
                          .convolution = StepConvolution(p),
                          .gates = GateOperands(p),
                          .norm_gate = Strided(p.norm_gate),
                          .norm_weight = Strided(p.norm_weight),
                          .out = Strided(p.out)};
  const int cluster_blocks = Heads::cluster_blocks(operands.group);
  launch_dependent(delta_step_kernel<Tile, Heads, Problem>,
                   {.blocks = static_cast<unsigned>(grid_rows(p) * p.key_heads * cluster_blocks),
                    .threads = Tile::kThreads,
                    .shared_bytes = sizeof(Shared<Tile>),
                    .cluster_blocks = cluster_blocks},
                   context, operands, p);
  if (operands.table.needs_second_kernel) launch_slot_faults(p, context);
}

}  // namespace

}  // namespace merganser::delta::decode
