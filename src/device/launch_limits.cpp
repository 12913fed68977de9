#include "device/launch_limits.h"

#include <string>

#include "core/text.h"
#include "merganser/error.h"

namespace merganser::device {
namespace {

std::string request(std::size_t shared_bytes, int cluster_blocks) {
  return concat(shared_bytes, " bytes of shared memory",
                cluster_blocks > 1 ? concat(" in clusters of ", cluster_blocks, " blocks") : "");
}

}  // namespace

void refuse_as_not_portable(std::size_t shared_bytes, int cluster_blocks) {
  throw Unsupported(concat("a portable kernel asks for ", request(shared_bytes, cluster_blocks),
                           ", but its tier allows ", kPortableSharedBytes,
                           " bytes and no clusters"));
}

void refuse_as_too_large(std::size_t shared_bytes, int cluster_blocks) {
  throw Unsupported(concat("a kernel asks for ", request(shared_bytes, cluster_blocks),
                           ", which this card, or this partition of it, cannot run"));
}

}  // namespace merganser::device
