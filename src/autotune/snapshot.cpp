#include "autotune/snapshot.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "autotune/machine.h"
#include "core/check.h"
#include "core/scalar.h"

namespace merganser::autotune {
namespace {

// Two right variants differ by a few roundings. The limit on each stretch catches a wrong tile or
// row, which the norm of a large output would hide.
constexpr double kOverallLimit = 0.02;
constexpr double kStretchLimit = 0.1;
constexpr std::int64_t kStretch = 256;

std::span<std::byte> memory_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  auto* begin = static_cast<std::byte*>(tensor.data);
  std::byte* end = begin + size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const auto reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (reach < 0 ? begin : end) += reach;
  }
  return {begin, end};
}

struct Squares {
  double of_errors = 0;
  double of_values = 0;
};

std::string off_by(double ratio_of_squares) {
  return concat("is off by ", std::round(1000 * std::sqrt(ratio_of_squares)) / 10, "%");
}

// Of the stretches that differ at all, so that the untouched part of a pool has no say.
std::optional<std::string> judge(std::span<const Squares> stretches) {
  if (stretches.empty()) return {};
  Squares total;
  for (const Squares& each : stretches) {
    total.of_errors += each.of_errors;
    total.of_values += each.of_values;
  }
  if (total.of_errors > kOverallLimit * kOverallLimit * total.of_values)
    return total.of_values > 0 ? off_by(total.of_errors / total.of_values) : "should be zero";
  for (const Squares& each : stretches) {
    const double scale =
        std::max(each.of_values, total.of_values / static_cast<double>(stretches.size()));
    if (each.of_errors > kStretchLimit * kStretchLimit * scale)
      return concat(off_by(each.of_errors / scale), " in places");
  }
  return {};
}

}  // namespace

Snapshot::Snapshot(const Tensor& tensor, const Context& context)
    : start_(memory_of(tensor).data()), dtype_(tensor.dtype), bytes_(memory_of(tensor).size()) {
  transfer(bytes_.data(), start_, bytes_.size(), context);
}

void Snapshot::restore(const Context& context) const {
  transfer(start_, bytes_.data(), bytes_.size(), context);
}

std::optional<std::string> Snapshot::fault(const Snapshot& expected) const {
  if (std::ranges::count(kIndexTypes, dtype_) != 0)
    return bytes_ == expected.bytes_ ? std::nullopt : std::optional("has other indices");

  const auto count = static_cast<std::int64_t>(bytes_.size()) / size_of(dtype_);
  const auto flat = [&](const std::vector<std::byte>& bytes) {
    return View<1>(Tensor(const_cast<std::byte*>(bytes.data()), dtype_, {}, {count}));
  };
  const View<1> got = flat(bytes_);
  const View<1> wanted = flat(expected.bytes_);
  std::vector<Squares> stretches;
  for (std::int64_t first = 0; first < count; first += kStretch) {
    const std::int64_t end = std::min(first + kStretch, count);
    const std::int64_t offset = first * size_of(dtype_);
    if (std::memcmp(&bytes_[offset], &expected.bytes_[offset], (end - first) * size_of(dtype_)) ==
        0)
      continue;
    Squares& squares = stretches.emplace_back();
    for (std::int64_t i = first; i < end; ++i) {
      const double x = cpu::load(got, i);
      const double y = cpu::load(wanted, i);
      if (std::isfinite(x) && std::isfinite(y)) {
        squares.of_errors += (x - y) * (x - y);
        squares.of_values += y * y;
      } else if (x != y && !(std::isnan(x) && std::isnan(y))) {
        return concat("has ", x, " in the place of ", y);
      }
    }
  }
  return judge(stretches);
}

bool is_dense(const Tensor& tensor) {
  return std::ssize(memory_of(tensor)) == tensor.numel() * size_of(tensor.dtype);
}

void poison(const Tensor& tensor, const Context& context) {
  const std::span<std::byte> memory = memory_of(tensor);
  const std::vector ones(memory.size(), std::byte{0xff});
  transfer(memory.data(), ones.data(), ones.size(), context);
}

}  // namespace merganser::autotune
