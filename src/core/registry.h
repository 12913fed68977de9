#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/variant.h"
#include "merganser/context.h"
#include "merganser/export.h"

// Every operator behind one type, so that the bindings need name none.
namespace merganser {

using Value = std::variant<std::monostate, Tensor, bool, std::int64_t, double, std::string_view>;
// One value for each of an operator's fields, in their order.
using Values = std::span<const Value>;

inline std::string_view type_name(const Value& value) {
  constexpr std::array kNames{"None", "Tensor", "bool", "int", "float", "str"};
  return kNames[value.index()];
}

// An operand that is `updated` is an input that the operator also writes.
enum class Role : std::uint8_t { input, updated, output, option };

class Outputs;

struct Operator {
  struct FieldInfo {
    std::string_view name;
    Role role;
    std::string_view type;  // as type_name gives it
    bool optional;
  };
  struct VariantInfo {
    std::string_view name;
    Tier tier;
    std::string_view summary;
  };

  std::string_view name;
  std::vector<FieldInfo> fields{};
  std::vector<VariantInfo> variants{};
  bool uses_workspace;
  void (*outputs)(Values, Outputs&);
  std::size_t (*workspace_size)(Values);
  std::string_view (*select)(Values, const DeviceInfo&);
  void (*run)(Values, const Context&);
};

MERGANSER_API std::span<const Operator> operators();
MERGANSER_API const Operator& find_operator(std::string_view name);

// A static one of these in an operator's source file lists it.
struct Registration {
  explicit Registration(Operator (*describe)()) noexcept;
};

struct BuildInfo {
  std::string_view version;
  std::string_view compiler;
  std::string_view cuda;              // empty in a build without CUDA
  std::string_view architectures;     // likewise
  std::span<const int> capabilities;  // the same, as numbers
};

MERGANSER_API BuildInfo build_info();

}  // namespace merganser
