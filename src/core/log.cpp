#include "core/log.h"

#include <cstdio>
#include <cstdlib>

#include "core/text.h"

namespace merganser::log {

bool is_on() {
  static const bool kOn = [] {
    const char* setting = std::getenv("MERGANSER_LOG");  // NOLINT(concurrency-mt-unsafe)
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  return kOn;
}

// In one piece, so that the lines of several threads do not mix.
void write(std::string_view line) { std::fputs(concat("merganser: ", line, "\n").c_str(), stderr); }

void warn(std::string_view line) { write(concat("warning: ", line)); }

}  // namespace merganser::log
