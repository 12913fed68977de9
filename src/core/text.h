#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "merganser/export.h"
#include "merganser/tensor.h"

namespace merganser {

MERGANSER_API std::ostream& operator<<(std::ostream& stream, DType dtype);
MERGANSER_API std::ostream& operator<<(std::ostream& stream, Device device);

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, item);
  return text;
}

}  // namespace merganser
