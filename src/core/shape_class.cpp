#include "core/shape_class.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <ranges>
#include <utility>
#include <vector>

#include "core/dtype.h"

namespace merganser::tuning {
namespace {

using Rounding = std::int64_t (*)(std::int64_t);

constexpr std::string_view kTransposes = "transpose_";

void append_tensor(std::string& text, const Tensor& tensor, Rounding round) {
  (text += traits_of(tensor.dtype).name) += '[';
  auto starts = reinterpret_cast<std::uintptr_t>(tensor.data);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (axis > 0) text += ',';
    text += std::to_string(round(tensor.shape[axis]));
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != 1)
      starts |= tensor.strides[axis] * size_of(tensor.dtype);
  }
  text += ']';
  const int last = tensor.rank - 1;
  if (last >= 0 && tensor.shape[last] > 1 && tensor.strides[last] != 1)
    text += last > 0 && tensor.strides[last - 1] == 1 ? ":transposed" : ":strided";
  if (starts % 16 != 0) text += ":unaligned";
}

// JAX has no strides, and sets transpose_b where PyTorch passes b.T. The two share a class.
Tensor as_multiplied(const Operator& op, Values values, std::size_t operand) {
  Tensor tensor = std::get<Tensor>(values[operand]);
  for (std::size_t i = 0; i < values.size() && tensor.rank >= 2; ++i) {
    const bool* set = std::get_if<bool>(&values[i]);
    const std::string_view name = op.fields[i].name;
    if (set == nullptr || !*set || !name.starts_with(kTransposes) ||
        name.substr(kTransposes.size()) != op.fields[operand].name)
      continue;
    std::swap(tensor.shape[tensor.rank - 1], tensor.shape[tensor.rank - 2]);
    std::swap(tensor.strides[tensor.rank - 1], tensor.strides[tensor.rank - 2]);
  }
  return tensor;
}

bool is_term(const Operator::FieldInfo& field) {
  return field.type != "float" && !field.name.starts_with(kTransposes);
}

std::string describe(const Operator& op, Values values, Rounding round) {
  std::string text;
  text.reserve(256);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    if (std::holds_alternative<std::monostate>(value) || !is_term(op.fields[i])) continue;
    if (!text.empty()) text += ' ';
    (text += op.fields[i].name) += '=';
    if (const auto* flag = std::get_if<bool>(&value)) {
      text += *flag ? "true" : "false";
    } else if (const auto* number = std::get_if<std::int64_t>(&value)) {
      text += std::to_string(round(*number));
    } else if (const auto* word = std::get_if<std::string_view>(&value)) {
      text += *word;
    } else {
      append_tensor(text, as_multiplied(op, values, i), round);
    }
  }
  return text;
}

// Whether append_tensor could have written it.
bool is_tensor_class(std::string_view text) {
  const auto take = [&](std::string_view start) {
    const bool there = text.starts_with(start);
    if (there) text.remove_prefix(start.size());
    return there;
  };
  if (!find_dtype([&](DType dtype) { return take(traits_of(dtype).name); }) || !take("["))
    return false;
  for (std::string_view separator; !take("]"); separator = ",") {
    std::int64_t size = 0;
    if (!take(separator)) return false;
    std::from_chars(text.begin(), text.end(), size);
    if (!take(std::to_string(size_class(size)))) return false;
  }
  if (!take(":transposed")) take(":strided");
  take(":unaligned");
  return text.empty();
}

}  // namespace

std::int64_t size_class(std::int64_t size) {
  constexpr int kSignificantBits = 4;
  constexpr std::int64_t kLargest = std::int64_t{1} << 62;
  if (size <= 1 << kSignificantBits || size >= kLargest) return size;
  const std::int64_t step =
      std::int64_t{1} << (std::bit_width(static_cast<std::uint64_t>(size)) - kSignificantBits);
  return (size + step - 1) / step * step;
}

std::string shape_class(const Operator& op, Values values) {
  return describe(op, values, size_class);
}

std::string exact_shapes(const Operator& op, Values values) {
  return describe(op, values, [](std::int64_t size) { return size; });
}

std::optional<std::string> in_order(const Operator& op, std::string_view shape_class) {
  std::vector<std::string_view> terms(op.fields.size());
  for (const auto piece : std::views::split(shape_class, ' ')) {
    const std::string_view term(piece.begin(), piece.end());
    if (term.empty()) continue;
    const std::size_t equals = term.find('=');
    const auto field =
        std::ranges::find(op.fields, term.substr(0, equals), &Operator::FieldInfo::name);
    if (equals == std::string_view::npos || field == op.fields.end() || !is_term(*field)) return {};
    if (field->type == "Tensor" && !is_tensor_class(term.substr(equals + 1))) return {};
    if (!std::exchange(terms[field - op.fields.begin()], term).empty()) return {};
  }
  std::erase(terms, std::string_view());
  if (terms.empty()) return {};
  return join(terms, " ");
}

}  // namespace merganser::tuning
