#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"

namespace merganser {

// The size of an axis: a number, or a formula of sizes that are not known yet. A formula is in
// postfix, as "s1 127 + 128 /", and python/merganser/ops/shapes.py evaluates it.
class Size {
 public:
  Size(std::int64_t value) : value_(value) {}
  static Size symbol(std::int64_t number) { return Size(concat("s", number)); }

  [[nodiscard]] std::int64_t value() const { return value_; }
  [[nodiscard]] std::string formula() const {
    return formula_.empty() ? std::to_string(value_) : formula_;
  }

  // Sizes that no check has seen yet may overflow, so these wrap.
  Size operator+(const Size& b) const { return apply("+", b, bits() + b.bits()); }
  Size operator-(const Size& b) const { return apply("-", b, bits() - b.bits()); }
  Size operator*(const Size& b) const { return apply("*", b, bits() * b.bits()); }
  Size operator/(int divisor) const { return apply("/", divisor, value_ / divisor); }
  Size operator<=(const Size& b) const { return apply("<=", b, value_ <= b.value_ ? 1 : 0); }
  [[nodiscard]] Size at_least(const Size& b) const {
    return apply("max", b, std::max(value_, b.value_));
  }
  // Of two that clash it is the first, and the operator's check objects.
  [[nodiscard]] Size broadcast(const Size& b) const {
    return apply("broadcast", b, value_ == 1 ? b.value_ : value_);
  }
  [[nodiscard]] Size blocks_of(int length) const { return (*this + (length - 1)) / length; }

 private:
  explicit Size(std::string formula) : formula_(std::move(formula)) {}

  [[nodiscard]] std::uint64_t bits() const { return value_; }
  [[nodiscard]] Size apply(const char* operation, const Size& b, std::uint64_t result) const {
    if (formula_.empty() && b.formula_.empty()) return static_cast<std::int64_t>(result);
    return Size(concat(formula(), " ", b.formula(), " ", operation));
  }

  std::int64_t value_ = 0;
  std::string formula_;
};

// A shape. An input may have too few axes, which is for the operator's check to report.
struct Sizes {
  std::vector<Size> axes;

  Sizes() = default;
  Sizes(std::initializer_list<Size> sizes) : axes(sizes) {}

  [[nodiscard]] int rank() const { return static_cast<int>(axes.size()); }

  // A negative axis counts from the end, and one that is missing has size 1.
  Size operator[](int axis) const {
    if (axis < 0) axis += rank();
    return axis >= 0 && axis < rank() ? axes[axis] : 1;
  }

  // All but the last `count` axes, and then `last`.
  [[nodiscard]] Sizes leading(int count = 1, std::initializer_list<Size> last = {}) const {
    Sizes result;
    result.axes.reserve(axes.size() + last.size());
    result.axes.assign(axes.begin(), axes.end() - std::min(count, rank()));
    result.axes.insert(result.axes.end(), last);
    return result;
  }
  [[nodiscard]] Sizes with_last(const Size& size) const { return leading(1, {size}); }

  [[nodiscard]] Size numel() const {
    return std::accumulate(axes.begin(), axes.end(), Size(1), std::multiplies());
  }

  [[nodiscard]] Sizes broadcast(const Sizes& other) const {
    Sizes result = rank() >= other.rank() ? *this : other;
    for (int axis = -std::min(rank(), other.rank()); axis < 0; ++axis)
      result.axes.end()[axis] = (*this)[axis].broadcast(other[axis]);
    return result;
  }
};

}  // namespace merganser
