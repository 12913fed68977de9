#pragma once

#include <string_view>

// All that the library prints: lines on standard error, about what the user has set up.
namespace merganser::log {

// Whether MERGANSER_LOG was 1 at the first call.
bool is_on();

void write(std::string_view line);
void warn(std::string_view line);

}  // namespace merganser::log
