#pragma once

#include <optional>

#include "core/variant.h"
#include "core/view.h"
#include "gemm/common/gating.h"
#include "merganser/gemm.h"

// What every matrix operator comes down to: a Product, and what its epilogue does with the
// accumulator.
namespace merganser::matmul {

// Two batch axes, rows and columns. A stride of 0 broadcasts, so vectors and scalars are Matrices
// too.
using Matrix = View<4>;
inline constexpr int kRowAxis = 2;
inline constexpr int kColumnAxis = 3;

// The extent along K that a block scale covers, and the rows of b that share one.
inline constexpr int kScaleBlock = 128;

// How a Hopper kernel divides a product. Each block takes tiles of rows x columns. Those of a
// cluster lie side by side and multicast an operand, or split K, or both.
struct Tiling {
  int rows = 0;  // 0 leaves the choice to the cost model
  int columns = 0;
  int cluster_rows = 1;
  int cluster_columns = 1;
  int splits = 1;

  [[nodiscard]] MERGANSER_HOST_DEVICE int multicast_blocks() const {
    return cluster_rows * cluster_columns;
  }
  [[nodiscard]] MERGANSER_HOST_DEVICE int cluster_blocks() const {
    return multicast_blocks() * splits;
  }
};

// acc = a b^T for each batch. Any size may be 0, and none is above kMaxExtent, nor is the count of
// batches.
struct Product {
  static constexpr int kMaxExtent = (1U << 31) - 1024;  // so that a tile's end is an int too

  int batches[2]{1, 1};
  int m = 0;
  int n = 0;
  int k = 0;
  Matrix a{};  // [.., M, K]
  Matrix b{};  // [.., N, K], in the dtype of a

  // Both or neither, in float32 and for float8 only: [.., M, K / 128] and [.., N / 128, K / 128].
  Matrix a_block_scale{};
  Matrix b_block_scale{};

  // Whether the epilogue needs column j together with column n / 2 + j. See Fusion::arrange.
  bool pairs_halves = false;
  // Whether it needs tiles that are multiples of 64 wide. Likewise.
  bool whole_patches = false;
  // Whether a row's bits may not depend on m or the batches. See invariance.h.
  bool batch_invariant = false;
  Tiling tiling{};

  [[nodiscard]] bool empty() const {
    return batches[0] == 0 || batches[1] == 0 || m == 0 || n == 0;
  }
};

// z = alpha row_scale column_scale acc + beta c + bias. Each Matrix is optional, and of any
// floating dtype.
struct Affine {
  float alpha = 1;
  float beta = 1;
  Matrix row_scale{};     // a column stride of 0
  Matrix column_scale{};  // a row stride of 0
  Matrix bias{};          // likewise
  Matrix c{};             // it may be `out` itself

  [[nodiscard]] bool is_identity() const {
    return alpha == 1 && !row_scale && !column_scale && !bias && !c;
  }
};

// The built-in epilogues. Outputs are of any floating dtype.
struct Fusion {
  Affine affine{};
  Activation activation = Activation::identity;
  std::optional<GateLayout> gating{};
  float gate_limit = kNoGateLimit;

  // Forward: pre_activation = z if it is given, and out = activation(z), which with gating has n /
  // 2 columns. Backward, with no Affine: z is the gradient of activation(pre_activation), and out
  // that of pre_activation. With gating, those two have 2n columns. `activated`, if given, takes
  // activation(pre_activation).
  bool backward = false;
  Matrix pre_activation{};
  Matrix out{};
  Matrix activated{};

  [[nodiscard]] bool pairs_halves() const { return !backward && gating == GateLayout::concat; }
  [[nodiscard]] GateClamp clamp() const { return GateClamp(gate_limit, pre_activation.dtype); }

  // The product, with what this asks of its tiles.
  [[nodiscard]] Product arrange(Product product) const {
    product.pairs_halves = pairs_halves();
    product.whole_patches = gating.has_value();
    return product;
  }
};

// Whether an operand is K-major or MN-major: which axis is contiguous. An axis of one element
// counts as such.
enum class Major : std::uint8_t { k, mn, neither };

inline Major major_of(const Matrix& operand, int rows, int k) {
  if (operand.stride[kColumnAxis] == 1) return Major::k;
  if (operand.stride[kRowAxis] == 1) return Major::mn;
  if (k <= 1) return Major::k;
  return rows <= 1 ? Major::mn : Major::neither;
}

// Each tier has these two. `multiply` takes what `refusal` lets pass, and needs no workspace.
template <Tier kTier>
Refusal refusal(const Product& product, const Fusion& fusion);
template <Tier kTier>
void multiply(const Product& product, const Fusion& fusion, const Context& context);

template <>
Refusal refusal<Tier::cpu>(const Product&, const Fusion&);
template <>
Refusal refusal<Tier::sm80>(const Product&, const Fusion&);
template <>
Refusal refusal<Tier::sm90>(const Product&, const Fusion&);
template <>
Refusal refusal<Tier::sm100>(const Product&, const Fusion&);
template <>
Refusal refusal<Tier::sm120>(const Product&, const Fusion&);
template <>
void multiply<Tier::cpu>(const Product&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm80>(const Product&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm90>(const Product&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm100>(const Product&, const Fusion&, const Context&);
template <>
void multiply<Tier::sm120>(const Product&, const Fusion&, const Context&);

}  // namespace merganser::matmul
