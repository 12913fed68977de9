#include "core/registry.h"

#include <algorithm>

namespace merganser {
namespace {

// Filled while the library loads, and constant afterwards.
std::vector<Operator>& table() {
  static std::vector<Operator> operators;
  return operators;
}

}  // namespace

Registration::Registration(Operator (*describe)()) noexcept { table().push_back(describe()); }

std::span<const Operator> operators() { return table(); }

const Operator& find_operator(std::string_view name) {
  const auto found = std::ranges::find(table(), name, &Operator::name);
  if (found == table().end()) {
    throw InvalidArgument(
        concat("Merganser ", build_info().version, " has no operator '", name, "'"));
  }
  return *found;
}

}  // namespace merganser
