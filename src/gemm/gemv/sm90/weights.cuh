#pragma once

#include "device/sm80/mma.cuh"
#include "gemm/formats/elements.h"
#include "gemm/gemv/sm90/vectors.cuh"

namespace merganser::matmul::gemv::sm90 {

// Where a lane is in a matrix: at this row and the next. Offsets within a matrix have 32 bits.
struct Position {
  unsigned row;
  int step;
};

// A lane's part of a step, straight from memory: two runs in each of its two rows.
template <typename Format, typename T>
class StepWeights {
  static constexpr bool kPacked = requires { Format::kFormat; };
  static constexpr bool kBlockScaled = std::is_same_v<Format, BlockFloat8>;
  static constexpr bool kTwoGroups = std::is_same_v<Format, quantized::Nvfp4>;  // in a run
  using Operand = std::conditional_t<kBlockScaled, device::fp16, T>;

 public:
  __device__ StepWeights(const Gemv& p, int expert)
      : p_(p),
        codes_start_(start_of(p.weight.codes, expert, ceil_div(Format::kBits, 8))),
        scales_start_(start_of(p.weight.scales, expert, size_of(p.weight.scales.dtype))),
        expert_(expert) {}

  __device__ __forceinline__ void load(const Divisor& by_group_size, Position at) {
    const int own = device::lane_index() % 4;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int column = at.step * kStepColumns<Format> + (4 * run + own) * kRunColumns<Format>;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        codes_[run][i] = load_run(column < p_.weight.columns,
                                  codes_at(at, i, own * sizeof(uint4)) + run * kStepBytes / 2);
      }
      // Past the row's end the vectors are zero, so any of its scales will do.
      if constexpr (kPacked) load_groups(by_group_size, at, run, column);
    }
    if constexpr (kBlockScaled) {
      const Matrix& scales = p_.weight.scales;
      const unsigned block = at.row / kScaleBlock * static_cast<unsigned>(scales.stride[kRowAxis]) +
                             at.step * static_cast<unsigned>(scales.stride[kColumnAxis]);
      scales_[0].x = !scales                        ? __float_as_uint(1)
                     : scales.dtype == DType::uint8 ? read<std::uint8_t>(scales_start_, block)
                                                    : read<std::uint32_t>(scales_start_, block);
    }
  }

  // `vector` is this lane's column of the MMA, and `own` are those of its sums.
  __device__ __forceinline__ void multiply(device::AccFragment& acc,
                                           const Vectors<Format, T>& vectors, int vector, int2 own,
                                           int step) const {
    const uint4* quads = vectors.at(vector, step) + device::lane_index() % 4;
    if constexpr (kBlockScaled) {
      device::AccFragment partial{};
      add_runs<Format>(partial, quads);
      const float of_block = p_.weight.scales.dtype == DType::uint8
                                 ? quantized::e8m0_value(scales_[0].x)
                                 : __uint_as_float(scales_[0].x);
      const float scales[] = {of_block * vectors.scale(own.x, step),
                              of_block * vectors.scale(own.y, step)};
      return promote(acc, partial, [&](int /*half*/, int slot) { return scales[slot]; });
    } else if constexpr (quantized::kMayBeSmall<Format, T>) {
      using quantized::SmallMxfp4;
      if (__all_sync(device::kAllLanes,
                     ((scales_[0].x | scales_[1].x) & SmallMxfp4::kLargeScales) == 0))
        return add_runs<SmallMxfp4>(acc, quads);
    } else if constexpr (quantized::kHasZeros<Format>) {
      // Where a quad's runs share a scale, it can wait for their sum.
      if (p_.weight.group_size >= kStepColumns<Format> / 2) {
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          device::AccFragment partial{};
          add_run(partial, quads, run, decoder<Format>(run));
          const float2 scales = device::unpack<T>(quantized::bits_in(scales_of<Format>(run)));
          promote(acc, partial,
                  [&](int half, int /*slot*/) { return half == 0 ? scales.x : scales.y; });
        }
        return;
      }
    }
    if constexpr (!kBlockScaled) add_runs<Format>(acc, quads);
  }

 private:
  // Zeros unless it exists. The rest of its 256 bytes come to L2, for the next step.
  __device__ static uint4 load_run(bool exists, const char* address) {
    uint4 run{};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; "
        "@p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(run.x), "+r"(run.y), "+r"(run.z), "+r"(run.w)
        : "l"(__cvta_generic_to_global(address)), "r"(int{exists}));
    return run;
  }

  // Pinned, or it would be computed again for each step.
  __device__ static const char* start_of(const Matrix& stack, int expert, int element_bytes) {
    const char* address =
        static_cast<const char*>(stack.data) + stack.offset(0, expert) * element_bytes;
    asm("" : "+l"(address));
    return address;
  }

  template <typename Value>
  __device__ static Value read(const char* start, unsigned index) {
    return __ldca(reinterpret_cast<const Value*>(start) + index);
  }

  [[nodiscard]] __device__ const char* codes_at(Position at, int row, unsigned byte) const {
    const auto row_bytes =
        static_cast<unsigned>(p_.weight.codes.stride[kRowAxis]) * ceil_div(Format::kBits, 8);
    return codes_start_ + ((at.row + row) * row_bytes + at.step * kStepBytes + byte);
  }

  __device__ static unsigned group_of(const Divisor& by_group_size, unsigned column) {
    if constexpr (requires { Format::kGroupSize; }) return column / Format::kGroupSize;
    return by_group_size.quotient(column);
  }

  // They stay bits, since converting them would wait for the loads.
  __device__ __forceinline__ void load_groups(const Divisor& by_group_size, Position at, int run,
                                              int column) {
    const quantized::PackedWeight& weight = p_.weight;
    const auto pair_in = [&](const Matrix& of_groups, int of_column) {
      const unsigned group = group_of(by_group_size, min(of_column, weight.columns - 1));
      return (group * static_cast<unsigned>(of_groups.stride[kRowAxis]) + at.row) / 2;
    };
    const unsigned pair = pair_in(weight.scales, column);
    constexpr bool kHasBytes = requires { Format::kScaleType; };
    if (kHasBytes || (!quantized::kHasZeros<Format> && weight.scales.dtype == DType::uint8)) {
      scales_[run].x = read<std::uint16_t>(scales_start_, pair);
    } else if (weight.scales.dtype == DType::float32) {
      scales_[run] = read<uint2>(scales_start_, pair);
    } else {
      scales_[run].x = read<std::uint32_t>(scales_start_, pair);
    }
    if constexpr (kTwoGroups) {
      scales_[run].y =
          read<std::uint16_t>(scales_start_, pair_in(weight.scales, column + Format::kGroupSize));
    }
    if constexpr (quantized::kHasZeros<Format>) {
      zeros_[run] = weight.zeros ? read<std::uint16_t>(weight.zeros.at<char>(0, expert_),
                                                       pair_in(weight.zeros, column))
                                 : quantized::kDefaultZero * 0x0101;
    }
  }

  // A function that gives a pair of values of one row of a run, counted in the order of their
  // columns.
  template <typename As>
  __device__ __forceinline__ auto decoder(int run) const {
    using namespace quantized;
    Two<T> zeros{};
    if constexpr (kHasZeros<As>) zeros = As::template zeros<T>(zeros_[run], 0);
    return [=, this](int row, int pair) {
      const auto word = [&](int i) { return (&codes_[run][row].x)[i]; };
      if constexpr (kPacked) {
        return bits_in(As::template decode<T>(word(pair % 4), pair / 4, both(zeros, row)));
      } else if constexpr (kBlockScaled) {
        return bits_in(from_e4m3<Operand>(word(pair / 2) >> pair % 2 * 16));
      } else {
        return word(pair);
      }
    };
  }

  // Of the two rows.
  template <typename As>
  __device__ __forceinline__ auto scales_of(int run, int group = 0) const {
    using namespace quantized;
    Two<T> scales;
    with_scale_type<As>(p_.weight.scales.dtype,
                        [&]<DType kType>(std::integral_constant<DType, kType>) {
                          scales = two_scales<As, T, kType>(
                              group == 0 ? scales_[run].x : scales_[run].y, scales_[run].y);
                        });
    return scales;
  }

  __device__ __forceinline__ static void add_run(device::AccFragment& acc, const uint4* quads,
                                                 int run, const auto& pair) {
#pragma unroll
    for (int i = 0; i < kRunColumns<Format> / 2; i += 2) {
      const uint4 x = quads[Vectors<Format, T>::place(run, i / 4)];
      device::mma<Operand>(acc, {{pair(0, i), pair(1, i), pair(0, i + 1), pair(1, i + 1)}},
                           {{i % 4 == 0 ? x.x : x.z, 0, i % 4 == 0 ? x.y : x.w, 0}});
    }
  }

  template <typename As>
  __device__ __forceinline__ void add_runs(device::AccFragment& acc, const uint4* quads) const {
    using namespace quantized;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto values = decoder<As>(run);
      if constexpr (kPacked) {
        const Two<T> first = scales_of<As>(run);
        const Two<T> second = kTwoGroups ? scales_of<As>(run, 1) : first;
        add_run(acc, quads, run, [&](int row, int pair) {
          return bits_in(
              __hmul2_rn(two_of<T>(values(row, pair)), both(pair < 8 ? first : second, row)));
        });
      } else {
        add_run(acc, quads, run, values);
      }
    }
  }

  // Only two of a lane's slots are columns of the MMA.
  __device__ static void promote(device::AccFragment& acc, const device::AccFragment& partial,
                                 auto scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc(i / 2, i % 2) += partial(i / 2, i % 2) * scale(i / 2, i % 2);
  }

  const Gemv& p_;
  const char *codes_start_, *scales_start_;  // the expert's
  int expert_;
  uint4 codes_[2][2];  // by run and row
  uint2 scales_[2]{};
  std::uint32_t zeros_[2]{};
};

}  // namespace merganser::matmul::gemv::sm90
