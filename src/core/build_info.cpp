#include <initializer_list>

#include "core/registry.h"

namespace merganser {

BuildInfo build_info() {
  static constexpr std::initializer_list<int> kCapabilities{MERGANSER_ARCHITECTURES};
  return {.version = MERGANSER_VERSION,
          .compiler = MERGANSER_COMPILER,
          .cuda = MERGANSER_CUDA_VERSION,
          .architectures = MERGANSER_ARCHITECTURE_NAMES,
          .capabilities = kCapabilities};
}

}  // namespace merganser
