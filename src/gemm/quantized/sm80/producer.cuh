#pragma once

#include "device/global_memory.cuh"
#include "gemm/formats/decode.cuh"
#include "gemm/mainloop/sm80/producer.cuh"

namespace merganser::matmul::quantized::sm80 {

using namespace matmul::sm80;

// The scales and the zero point of 32 columns of one row. They stay
// bits until `decoder`, since converting them would wait for the loads.
class GroupBits {
 public:
  GroupBits() = default;

  __device__ __forceinline__ GroupBits(const PackedWeight& weight, const Divisor& by_group_size,
                                       int expert, int row, int column) {
    const WeightFormat format = weight.format;
    const unsigned group = by_group_size.quotient(column);
    const auto byte = [&](const Matrix& matrix, unsigned of_group) -> std::uint32_t {
      return __ldg(matrix.at<std::uint8_t>(0, expert, of_group, row));
    };
    const bool is_fp4 = format == WeightFormat::mxfp4 || format == WeightFormat::nvfp4;
    scales_[0] = is_fp4 || weight.scales.dtype == DType::uint8
                     ? byte(weight.scales, group)
                     : device::load_bits(weight.scales, 0, expert, group, row);
    if (format == WeightFormat::nvfp4 && column + Nvfp4::kGroupSize < weight.columns)
      scales_[1] = byte(weight.scales, group + 1);
    if (format == WeightFormat::int4)
      zero_ = weight.zeros ? byte(weight.zeros, group) : kDefaultZero;
  }

  // A function that gives the weights of a pair of a word, among those columns.
  template <typename Format, typename T>
  __device__ __forceinline__ auto decoder(DType scale_type) const {
    constexpr bool kTwoScales = std::is_same_v<Format, Nvfp4>;
    Two<T> scales;
    with_scale_type<Format>(scale_type, [&]<DType kType>(std::integral_constant<DType, kType>) {
      scales = two_scales<Format, T, kType>(kTwoScales ? scales_[0] | scales_[1] << 8 : scales_[0]);
    });
    Two<T> zeros{};
    if constexpr (kHasZeros<Format>) zeros = both(Format::template zeros<T>(zero_, 0), 0);
    return [=](std::uint32_t word, int pair) {
      const Two<T> weights = __hmul2_rn(Format::template decode<T>(word, pair, zeros),
                                        both(scales, kTwoScales ? pair / 2 : 0));
      if constexpr (kTwoScales)
        return bits_in(__hmul2_rn(weights, two_powers<T, Nvfp4::kSumShift>()));
      return bits_in(weights);
    };
  }

 private:
  std::uint32_t scales_[2]{};
  std::uint32_t zero_ = 0;
};

// Decodes a tile's weights on their way to shared memory. Whichever way the product runs, a line
// there is 64 neighbouring columns of one of the weight's rows, and a thread takes half of one.
// It fetches the codes a K tile ahead.
template <typename Target, int kThreads>
class DecodingLoader {
  static constexpr int kThreadBytes = kRowCodes * 2;
  static_assert(sizeof(Target) == kThreads * kThreadBytes);

 public:
  __device__ DecodingLoader(const PackedWeight& weight, const Divisor& by_group_size,
                            const OperandView& view, int tile_k)
      : weight_(weight), by_group_size_(by_group_size), view_(view), tile_k_(tile_k) {
    fetch(0);
  }

  // K tiles come in order.
  __device__ void load(int k_tile, Target& to) {
    with_format(weight_.format, view_.matrix.dtype,
                [&]<typename Format, typename T>(Format, T) { decode<Format, T>(to); });
    fetch(k_tile + 1);
  }

 private:
  // Outside the weight, everything is zero.
  __device__ void fetch(int k_tile) {
    const auto first = Target::element_at(view_.access.major, threadIdx.x * kThreadBytes, 2);
    const int across = view_.rows.template at<Target::kRows>(first.row);
    const int along = k_tile * tile_k_ + first.k;
    const bool transposed = view_.access.major == Major::mn;
    const int row = transposed ? along : across;
    const int column = transposed ? across : along;
    const int expert = view_.batch[grouped::kGroupAxis];
    codes_[0] = codes_[1] = {};
    group_ = {};
    if (row >= weight_.rows || column >= weight_.columns) return;

    const bool wide = bits_of(weight_.format) == 8;
    const int byte = wide ? column : column / 2;
    const auto* codes = weight_.codes.at<std::uint8_t>(0, expert, row) + byte;
    codes_[0] = __ldg(reinterpret_cast<const uint4*>(codes));
    if (wide) codes_[1] = __ldg(reinterpret_cast<const uint4*>(codes) + 1);
    constexpr int kAheadBytes = 256;
    device::prefetch_to_l2(codes + kAheadBytes,
                           !transposed && byte + kAheadBytes < weight_.row_bytes());

    group_ = {weight_, by_group_size_, expert, row, column};
  }

  template <typename Format, typename T>
  __device__ __forceinline__ void decode(Target& to) const {
    constexpr int kWordPairs = 16 / Format::kBits;
    const auto decoded = group_.decoder<Format, T>(weight_.scales.dtype);
#pragma unroll
    for (int pair = 0; pair < kRowCodes / kVectorWidth; ++pair) {
      const auto [x, y, z, w] = codes_[pair / kWordPairs];
      const int own = pair % kWordPairs;
      const unsigned offset = threadIdx.x * kThreadBytes + pair * kVectorBytes;
      *device::shared_pointer<uint4>(device::shared_address(&to) +
                                     Target::swizzled(view_.access.major, offset)) = {
          decoded(x, own), decoded(y, own), decoded(z, own), decoded(w, own)};
    }
  }

  const PackedWeight& weight_;
  const Divisor& by_group_size_;
  OperandView view_;
  int tile_k_;
  uint4 codes_[2];
  GroupBits group_;
};

// The grouped kernel's policy for b.
struct DecodedWeights {
  static constexpr bool kMayBeFloat8 = false;

  PackedWeight weight;
  Divisor by_group_size;

  template <typename Target, int kThreads>
  __device__ DecodingLoader<Target, kThreads> loader(const OperandView& view, int tile_k) const {
    return {weight, by_group_size, view, tile_k};
  }
};

}  // namespace merganser::matmul::quantized::sm80
