// Stands in for cluster_limit_cuda.cpp in a build without CUDA.
#include "device/cluster_limit.h"

namespace merganser::device {

int max_cluster_blocks(const Context& /*context*/) { return 1; }

}  // namespace merganser::device
