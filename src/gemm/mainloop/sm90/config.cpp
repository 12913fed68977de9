#include "gemm/mainloop/sm90/config.h"

#include <algorithm>
#include <limits>
#include <map>
#include <regex>
#include <tuple>

#include "core/tuning.h"
#include "device/cluster_limit.h"
#include "gemm/common/refusals.h"
#include "gemm/mainloop/sm90/cost_model.h"

namespace merganser::matmul {
namespace sm90 {
namespace {

constexpr std::size_t kRememberedChoices = 256;

// Gates and ups come in pairs of strips, and a transposed half must fill whole boxes.
bool suits(const Product& p, TileShape tile) {
  if (p.pairs_halves && major_of(p.b, p.n, p.k) == Major::mn) return tile.columns % 128 == 0;
  return !(p.pairs_halves || p.whole_patches) || tile.columns % 64 == 0;
}

Tiling cheapest(const Product& product, std::span<const TileShape> tiles, int multiprocessors,
                int max_cluster_blocks) {
  const CostModel model(product, multiprocessors);
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  for (const TileShape& tile : tiles) {
    if (!suits(product, tile) || (tile.rows > kWarpgroupRows && product.m <= kWarpgroupRows))
      continue;
    for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      if (down > 1 && product.m <= tile.rows) continue;
      if (across > 1 && (product.m <= kWarpgroupRows || product.n <= tile.columns)) continue;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const Tiling tiling{tile.rows, tile.columns, down, across, splits};
        if (tiling.cluster_blocks() > max_cluster_blocks) break;
        if (splits > 1 && (product.batch_invariant || !model.may_split(tiling))) break;
        if (const double cost = model.microseconds(tiling); cost < least) {
          best = tiling;
          least = cost;
        }
      }
    }
  }
  return best;
}

// What the autotuner tries, in every product. The dense Hopper kernel has every tile and cluster
// that any other has, but for the short tile of quantised weights.
std::vector<std::string> tilings() {
  std::vector<std::string> all;
  std::vector<TileShape> tiles(kAllTiles.begin(), kAllTiles.end());
  tiles.push_back({32, 256});
  for (const auto& [rows, columns] : tiles) {
    for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const int blocks = down * across * splits;
        if (blocks > kMaxClusterBlocks || (splits > 1 && columns % 32 != 0)) break;
        const std::string cluster = blocks > 1 ? concat(":", down, "x", across, "x", splits) : "";
        all.push_back(concat(rows, "x", columns, cluster));
      }
    }
  }
  return all;
}

const tuning::TunableRegistration kTiling({"tiling", tilings});
const tuning::TunableRegistration kDownTiling({"down_tiling", tilings});

}  // namespace

Tiling parse_tiling(const Check& check, std::optional<std::string_view> option,
                    std::string_view name) {
  if (!option) return {};
  const std::string_view text = *option;
  static const std::regex kForm(R"((\d{1,3})x(\d{1,3})(?::([12])x([12])x([1-8]))?)");
  std::match_results<std::string_view::const_iterator> match;
  check.that(text.size() < 16 && std::regex_match(text.begin(), text.end(), match, kForm), name,
             "expected a form such as 128x256 or 128x256:2x1x1, got '", text, "'");
  const auto number = [&](int group) { return match[group].matched ? std::stoi(match[group]) : 1; };
  const Tiling tiling{number(1), number(2), number(3), number(4), number(5)};
  check.that(
      tiling.rows > 0 && tiling.multicast_blocks() <= 2 &&
          tiling.cluster_blocks() <= kMaxClusterBlocks,
      name, "expected a tile, and a cluster of at most 8 blocks with at most 2 side by side, got '",
      text, "'");
  return tiling;
}

Refusal tiling_refusal(const Product& product, std::span<const TileShape> tiles) {
  const Tiling& wanted = product.tiling;
  if (wanted.rows == 0) return {};
  // Each tile then has a cluster of its own.
  const double tiles_at_most = 2.0 * product.batches[0] * product.batches[1] *
                               ceil_div(product.m, wanted.rows) *
                               ceil_div(product.n, std::max(wanted.columns, 1));
  if (wanted.splits > 1 && tiles_at_most * wanted.cluster_blocks() > Product::kMaxExtent)
    return "cannot split K for so many tiles";
  std::vector<std::string> names;
  for (const TileShape& tile : tiles) {
    if (!suits(product, tile)) continue;
    if (tile.rows == wanted.rows && tile.columns == wanted.columns) return {};
    names.push_back(concat(tile.rows, "x", tile.columns));
  }
  return concat("has the tiles ", join(names), " for this call, got ", wanted.rows, "x",
                wanted.columns);
}

Tiling choose_tiling(const Product& p, std::span<const TileShape> tiles, int multiprocessors,
                     int max_cluster_blocks) {
  if (p.tiling.rows != 0) {
    if (const Refusal refusal = tiling_refusal(p, tiles))
      throw Unsupported(concat("sm90 ", *refusal));
    if (p.tiling.cluster_blocks() > max_cluster_blocks) {
      throw Unsupported(concat("sm90 has clusters of at most ", max_cluster_blocks,
                               " blocks here, and the tiling needs ", p.tiling.cluster_blocks()));
    }
    return p.tiling;
  }
  // The search takes up to 8 microseconds, and a model repeats a few shapes.
  const std::tuple question{p.batches[0] * p.batches[1],
                            p.m,
                            p.n,
                            p.k,
                            p.a.dtype,
                            major_of(p.a, p.m, p.k),
                            major_of(p.b, p.n, p.k),
                            p.pairs_halves,
                            p.whole_patches,
                            p.batch_invariant,
                            tiles.data(),
                            multiprocessors,
                            max_cluster_blocks};
  thread_local std::map<std::remove_const_t<decltype(question)>, Tiling> answers;
  if (answers.size() == kRememberedChoices) answers.clear();
  const auto [answer, is_new] = answers.try_emplace(question);
  if (is_new) answer->second = cheapest(p, tiles, multiprocessors, max_cluster_blocks);
  return answer->second;
}

Tiling choose_tiling(const Product& p, std::span<const TileShape> tiles, const Context& context) {
  const int multiprocessors = device_info(context.device).multiprocessors;
  const Tiling best = choose_tiling(p, tiles, multiprocessors);
  if (best.cluster_blocks() <= device::kSureClusterBlocks) return best;
  const int most = device::max_cluster_blocks(context);
  return best.cluster_blocks() <= most ? best : choose_tiling(p, tiles, multiprocessors, most);
}

std::span<const TileShape> tiles_for(const Product& product, const Fusion& fusion) {
  if (fusion.backward) return kBackwardTiles;
  if (product.a.dtype == DType::float8_e4m3fn) return kFewTiles;
  return kAllTiles;
}

}  // namespace sm90

template <>
Refusal refusal<Tier::sm90>(const Product& product, const Fusion& fusion) {
  if (Refusal refusal = tma_refusal(product, fusion)) return refusal;
  return sm90::tiling_refusal(fusion.arrange(product), sm90::tiles_for(product, fusion));
}

}  // namespace merganser::matmul
