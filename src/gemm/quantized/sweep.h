#pragma once

#include <variant>

#include "gemm/formats/elements.h"

// The passes that convert weights. Each is a function of an Index, which every tier runs.
namespace merganser::matmul::quantized {

// Writes kRowCodes of a packed row, which `piece.column` numbers, from code_of(element).
template <int kBits, typename CodeOf>
MERGANSER_HOST_DEVICE void write_piece(const PackedWeight& to, Index piece, const CodeOf& code_of) {
  struct alignas(16) Piece {
    std::uint16_t halves[kRowCodes * kBits / 16];
  } packed{};
  const int first = piece.column * kRowCodes;
  for (int i = 0; i < kRowCodes && first + i < to.columns; ++i) {
    const CodePlace place(to.format, i);
    packed.halves[place.half()] |= place.deposit(code_of(piece.at_column(first + i)));
  }
  *reinterpret_cast<Piece*>(piece.at_column(piece.column * sizeof(Piece)).in(to.codes)) = packed;
}

// Of so many elements of a row. It is NaN unless they are all finite.
MERGANSER_HOST_DEVICE inline float largest_magnitude(const Matrix& stack, Index first, int count) {
  std::uint32_t most = 0;
  for (int i = 0; i < count; ++i) {
    const std::uint32_t bits =
        fp8::magnitude_bits(load_real(stack, first.at_column(first.column + i)));
    most = bits > most ? bits : most;
  }
  return most < fp8::magnitude_bits(INFINITY) ? std::bit_cast<float>(most) : NAN;
}

// Under a scale of zero or NaN, the codes do not matter.
MERGANSER_HOST_DEVICE inline float in_units(float value, float scale) {
  return scale > 0 ? value / scale : 0;
}

// Over the pieces of the packed rows.
struct PackCodes {
  Matrix codes;
  PackedWeight to;

  MERGANSER_HOST_DEVICE void operator()(Index piece) const {
    if (bits_of(to.format) == 8)
      return write_piece<8>(to, piece, [&](Index i) { return *i.in(codes); });
    write_piece<4>(to, piece, [&](Index i) {
      return *i.at_column(i.column / 2).in(codes) >> i.column % 2 * 4 & 0xf;
    });
  }
};

// Over the packed scales.
struct PackScales {
  Matrix scales;
  Matrix zeros;
  PackedWeight to;

  MERGANSER_HOST_DEVICE void operator()(Index entry) const {
    const Index source = entry.transposed();
    for (int i = 0; i < size_of(scales.dtype); ++i) entry.in(to.scales)[i] = source.in(scales)[i];
    if (!zeros) return;
    const std::uint8_t zero = *source.in(zeros);
    *entry.in(to.zeros) = zero > kMaxZero ? kMaxZero : zero;
    if (zero > kMaxZero) store_real(NAN, to.scales, entry);
  }
};

// Over [matrix, 1, row]: each row's largest magnitude, divided.
struct ReduceRows {
  Matrix in;
  int columns;
  float divisor;
  Matrix out;

  MERGANSER_HOST_DEVICE void operator()(Index i) const {
    store_real(largest_magnitude(in, i.transposed(), columns) / divisor, out, i);
  }
};

// Over the packed scales. docs/quantized.md has the rules.
struct ChooseScales {
  Matrix weight;
  Matrix tensor_scale;
  PackedWeight to;

  MERGANSER_HOST_DEVICE void operator()(Index entry) const {
    const int first = entry.row * to.group_size;
    const int count = to.columns - first < to.group_size ? to.columns - first : to.group_size;
    const float largest = largest_magnitude(weight, entry.transposed().at_column(first), count);
    switch (to.format) {
      case WeightFormat::int4: return store_real(largest / 7.5F, to.scales, entry);
      case WeightFormat::int8: return store_real(largest / 127, to.scales, entry);
      case WeightFormat::fp8: return store_real(largest / kLargestE4m3, to.scales, entry);
      case WeightFormat::mxfp4: {
        constexpr std::uint32_t kTop = 2;  // e2m1's largest exponent
        const std::uint32_t exponent = fp8::magnitude_bits(largest) >> 23;
        *entry.in(to.scales) =
            exponent == kNanE8m0 ? kNanE8m0 : (exponent > kTop ? exponent - kTop : 0);
        return;
      }
      case WeightFormat::nvfp4:
        *entry.in(to.scales) = nearest_code(
            WeightFormat::fp8, in_units(largest, kLargestE2m1 * load_scale(tensor_scale, entry)));
    }
  }
};

// Over the pieces of the packed rows, once the scales are chosen.
struct RoundCodes {
  Matrix weight;
  Matrix tensor_scale;
  PackedWeight to;

  MERGANSER_HOST_DEVICE void operator()(Index piece) const {
    const auto code_of = [&](Index i) {
      const float scale = ScaleGroup(to, i).scale() * load_scale(tensor_scale, i);
      return nearest_code(to.format, in_units(load_real(weight, i), scale));
    };
    if (bits_of(to.format) == 8) return write_piece<8>(to, piece, code_of);
    write_piece<4>(to, piece, code_of);
  }
};

// Over the weight's elements.
struct Dequantize {
  PackedWeight weight;
  Matrix tensor_scale;
  Matrix out;

  MERGANSER_HOST_DEVICE void operator()(Index i) const {
    store_real(ScaleGroup(weight, i)[i] * load_scale(tensor_scale, i), out, i);
  }
};

// Over the entries, for kernels that read only float32. Absent scales give ones.
struct WidenScales {
  Matrix scales;
  Matrix out;

  MERGANSER_HOST_DEVICE void operator()(Index i) const {
    store_real(load_scale(scales, i), out, i);
  }
};

// One of those as a step of a StepPlan.
struct Sweep {
  std::int64_t matrices;
  int rows;
  int columns;
  std::variant<PackCodes, PackScales, ReduceRows, ChooseScales, RoundCodes, Dequantize, WidenScales>
      body;

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      run_on_cpu();
    } else {
      launch(context);
    }
  }

 private:
  void run_on_cpu() const;
  void launch(const Context& context) const;
};

}  // namespace merganser::matmul::quantized
