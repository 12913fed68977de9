#include <nvtx3/nvToolsExt.h>

#include <string>

#include "core/profiler.h"

namespace merganser::profiler {
namespace {

// Null unless a tool has given NVTX its functions.
nvtxDomainHandle_t domain() {
  static auto* const kDomain = nvtxDomainCreateA("Merganser");
  return kDomain;
}

}  // namespace

bool is_attached() { return domain() != nullptr; }

Range::Range(std::string_view name) {
  if (!is_attached()) return;
  const std::string text(name);
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = text.c_str();
  nvtxDomainRangePushEx(domain(), &attributes);
}

Range::~Range() {
  if (is_attached()) nvtxDomainRangePop(domain());
}

}  // namespace merganser::profiler
