#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/registry.h"

// A shape class names the calls of an operator that one measurement stands for, as in
//
//   a=bfloat16[256,7168] b=bfloat16[7168,1536]:transposed activation=gelu out=bfloat16[256,1536]
//
// Tuning files hold these, so within a version of their format the rules may not change. They are
// in docs/tuning.md.
namespace merganser::tuning {

// Rounded up to four significant bits, which makes eight classes between two powers of two.
std::int64_t size_class(std::int64_t size);

// Of Request::values.
std::string shape_class(const Operator& op, Values values);
// In the same form, with sizes as they are.
std::string exact_shapes(const Operator& op, Values values);

// The class with its terms in the order that shape_class gives, if a call of `op` could have it.
std::optional<std::string> in_order(const Operator& op, std::string_view shape_class);

}  // namespace merganser::tuning
