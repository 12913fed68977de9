#include "rotary/rotation.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/contents.h"

namespace merganser::rotary {
namespace {

// Of a tensor that must broadcast to `full`.
template <int kRank>
View<kRank> broadcast_view(const Check& check, std::string_view name, const Tensor& tensor,
                           std::array<std::int64_t, kRank> full, std::string_view axes) {
  if (tensor.rank == 0 || tensor.rank > kRank) check.shape(name, tensor, full, axes);
  const int missing = kRank - tensor.rank;
  View<kRank> view;
  view.data = tensor.data;
  view.dtype = tensor.dtype;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    check.that(tensor.shape[axis] == full[missing + axis], name, "expected shape [", axes, "] = [",
               join(full), "] or one that broadcasts to it, got [",
               join(std::span(tensor.shape).first(tensor.rank)), "]");
    view.stride[missing + axis] = tensor.strides[axis];
  }
  return view;
}

}  // namespace

Rotation check_rotation(const Check& check, std::string_view name, const Tensor& heads,
                        const RotationArgs& args) {
  check.rank(name, heads, 4, "B, T, H, D");
  check.dtype(name, heads, kFloatTypes);
  const std::int64_t size = heads.shape[3];
  check.that(size % 2 == 0, name, "expected an even head size, got ", size);

  const Tensor& cos = args.cos;
  if (args.positions) check.rank("cos", cos, 2, "P, R / 2");
  const std::int64_t pairs = cos.rank > 0 ? cos.shape[cos.rank - 1] : size / 2;
  check.that(pairs <= size / 2, "cos", "expected shape [..., R / 2] with R at most the head size, ",
             size, ", got R / 2 = ", pairs);
  check.that(args.offset >= 0 && args.offset <= size - 2 * pairs, "offset",
             "expected a number from 0 to D - R = ", size - 2 * pairs, ", got ", args.offset);
  const std::int64_t rows = args.positions ? cos.shape[0] : heads.shape[1];
  const auto table = [&](std::string_view table_name, const Tensor& tensor) {
    return broadcast_view<3>(check, table_name, tensor, {heads.shape[0], rows, pairs},
                             "B, T, R / 2");
  };

  Rotation rotation{.table_rows = rows,
                    .size = size,
                    .offset = args.offset,
                    .pairs = pairs,
                    .interleaved = args.interleaved};
  rotation.cos = table("cos", cos);
  check.dtype("cos", cos, kFloatTypes);
  check.shape("sin", args.sin, std::span(cos.shape).first(cos.rank), "");
  check.dtype("sin", args.sin, cos.dtype);
  rotation.sin = table("sin", args.sin);
  if (args.positions) {
    rotation.positions = broadcast_view<2>(check, "positions", *args.positions,
                                           {heads.shape[0], heads.shape[1]}, "B, T");
    check.dtype("positions", *args.positions, kIndexTypes);
  }
  return rotation;
}

void check_positions(const Check& check, const RotationArgs& args, const Context& context) {
  if (!args.positions) return;
  const std::vector<std::int64_t> entries = entries_to_check(*args.positions, context);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    check.that(entries[i] >= 0 && entries[i] < args.cos.shape[0], "positions", "expected entry ", i,
               " in [0, ", args.cos.shape[0], "), got ", entries[i]);
  }
}

Refusal slice_refusal(const Rotation& rotation) {
  constexpr int kSlice = 2 * kVectorWidth;
  if (rotation.size % kSlice != 0)
    return concat("needs a head size that is a multiple of ", kSlice, ", got ", rotation.size);
  if (rotation.pairs % kVectorWidth != 0 || rotation.offset % kVectorWidth != 0) {
    return concat("needs a multiple of ", kSlice, " channels to turn, from a multiple of ",
                  kVectorWidth, ", got ", 2 * rotation.pairs, " from ", rotation.offset);
  }
  const int bytes = kVectorWidth / 2 * size_of(rotation.cos.dtype);
  if (rotation.pairs > 0 && !(rotation.cos.rows_aligned(bytes) && rotation.sin.rows_aligned(bytes)))
    return concat("needs contiguous rows of the tables that are aligned to ", bytes, " bytes");
  return {};
}

}  // namespace merganser::rotary
