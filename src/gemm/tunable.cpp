// The values that the autotuner tries for `tiling`, in dense and in grouped products.
#include "core/tuning.h"
#include "gemm/hopper/tilings.h"

namespace merganser::matmul {
namespace {

// The dense Hopper kernel has every tile and cluster that any other has.
std::vector<std::string> tilings() {
  std::vector<std::string> all;
  for (const auto& [rows, columns] : hopper::kAllTiles) {
    for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const int blocks = down * across * splits;
        if (blocks > hopper::kMaxClusterBlocks || (splits > 1 && columns % 32 != 0)) break;
        const std::string cluster = blocks > 1 ? concat(":", down, "x", across, "x", splits) : "";
        all.push_back(concat(rows, "x", columns, cluster));
      }
    }
  }
  return all;
}

const tuning::TunableRegistration kTiling({"tiling", tilings});

}  // namespace
}  // namespace merganser::matmul
