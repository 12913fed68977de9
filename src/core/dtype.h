#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "merganser/tensor.h"

namespace merganser {

struct DTypeTraits {
  std::string_view name;  // as PyTorch and NumPy have it
  int bits;
};

// With no default, so that the compiler asks for each new enumerator.
constexpr DTypeTraits traits_of(DType dtype) {
  switch (dtype) {
    case DType::float32: return {"float32", 32};
    case DType::float16: return {"float16", 16};
    case DType::bfloat16: return {"bfloat16", 16};
    case DType::int32: return {"int32", 32};
    case DType::int64: return {"int64", 64};
    case DType::float8_e4m3fn: return {"float8_e4m3fn", 8};
    case DType::uint8: return {"uint8", 8};
    case DType::int8: return {"int8", 8};
    case DType::boolean: return {"bool", 8};
  }
  return {"an unknown dtype", 0};
}

template <typename Predicate>
constexpr std::optional<DType> find_dtype(const Predicate& matches) {
  for (int number = 0; traits_of(static_cast<DType>(number)).bits > 0; ++number) {
    if (matches(static_cast<DType>(number))) return static_cast<DType>(number);
  }
  return {};
}

// For a dispatcher, when a check or a refusal has let through a dtype that it has no case for.
[[noreturn, gnu::cold]] inline void unhandled(DType dtype) {
  throw std::logic_error("this variant has no code for " + std::string(traits_of(dtype).name));
}

}  // namespace merganser
