#include "core/outputs.h"

#include <algorithm>
#include <span>

namespace merganser {

Tensor Outputs::Output::tensor() const {
  std::vector<std::int64_t> shape(sizes.axes.size());
  std::ranges::transform(sizes.axes, shape.begin(), &Size::value);
  return {nullptr, type.dtype, {}, shape};
}

Sizes Outputs::of(const Tensor& input) const {
  Sizes sizes;
  sizes.axes.reserve(input.rank);
  for (int axis = 0; axis < input.rank; ++axis) sizes.axes.push_back(size(input.shape[axis]));
  return sizes;
}

std::optional<std::string_view> Outputs::request(std::string_view option) const {
  if (requests_ == nullptr) return {};
  const auto found = requests_->find(option);
  if (found == requests_->end()) return {};
  return found->second;
}

bool Outputs::wants(std::initializer_list<std::string_view> inputs) const {
  const auto wanted = request("wanted");
  return !wanted || std::ranges::any_of(inputs, [&](std::string_view input) {
    return concat(",", *wanted, ",").find(concat(",", input, ",")) != std::string::npos;
  });
}

Outputs::Type Outputs::any_float(DType usual, std::string_view option) const {
  const auto name = request(option);
  return {name ? Check("outputs").dtype_named(option, *name) : usual, true};
}

const Outputs::Output* Outputs::find(std::string_view name) const {
  const auto found = std::ranges::find(stated_, name, &Output::name);
  return found == stated_.end() ? nullptr : &*found;
}

void Outputs::check(const Check& check, std::string_view name, const Tensor* given) const {
  const Output* stated = find(name);
  if (given == nullptr)
    return check.that(stated == nullptr || stated->when, name, "expected a tensor, got none");
  if (stated == nullptr) check.fail(name, "expected none without its input, got a tensor");
  const std::span shape(given->shape.data(), given->rank);
  if (!std::ranges::equal(stated->sizes.axes, shape, {}, &Size::value)) {
    const Tensor expected = stated->tensor();
    check.shape(name, *given, std::span(expected.shape).first(expected.rank), stated->axes);
  }
  if (stated->type.any_float) return check.dtype(name, *given, kFloatTypes);
  check.dtype(name, *given, stated->type.dtype);
}

}  // namespace merganser
