#include "gemm/gemv/sm90/config.h"

#include <cmath>
#include <limits>

namespace merganser::matmul::gemv {
namespace sm90 {
namespace {

constexpr std::size_t kSharedBytes = 224 << 10;  // of a multiprocessor, for all its blocks
constexpr int kMaxGridRows = (1 << 16) - 1;

// A block of one warp for each term.
Config smallest_config(const Gemv& p) {
  const int step_columns = kStepBytes * 8 / p.bits();
  return {.width = p.expert_ids ? 1 : p.slots,
          .tiles = 1,
          .teams = 1,
          .terms = p.terms,
          .splits = 1,
          .steps = ceil_div(p.weight.columns, step_columns),
          .step_quads = step_columns / kVectorWidth};
}

// Enough for most of the slots that share an expert.
int width_for(const Gemv& p, const Config& config) {
  constexpr int kMostVectorBytes = 48 << 10;
  if (!p.expert_ids || p.weights || p.slots == p.repeats) return config.width;
  const int fitting = kMostVectorBytes / (16 * config.vector_quads());
  return std::clamp(std::min(fitting, p.slots / p.repeats), 1, kMaxWidth);
}

// For ranking, in about microseconds. It is fitted to an H200, at a thousand configurations.
double cost_of(const Gemv& p, double experts, const Config& c, int multiprocessors) {
  constexpr double kByte = 1.55e-7;  // from memory
  constexpr double kWaveLatency = 0.61;
  constexpr double kStepLatency = 0.6;
  // Of a multiprocessor's time.
  constexpr double kWarp = 0.09;
  constexpr double kVectorColumn = 1.36e-4;
  const double step = p.bits() == 4 ? 0.025 : 0.008;

  const auto resident = static_cast<double>(
      std::min<std::size_t>(kMaxWarps / c.warps(), kSharedBytes / (c.shared_bytes() + 1280)));
  if (resident == 0) return std::numeric_limits<double>::infinity();
  const double outputs = c.width > 1 ? experts : 1.0 * p.slots / p.terms;
  const double blocks = outputs * ceil_div(tiles_of(p), c.tiles);
  const double mean = blocks / multiprocessors;
  const double waves = std::ceil(std::ceil(mean) / resident);
  // Blocks that start beside the kernel before crowd into the multiprocessors that it left free.
  const double of_busiest =
      waves > 1 ? mean + 0.56 : std::lerp(std::ceil(mean), std::min(resident, blocks), 0.43);
  const double of_block = step * c.tiles * c.terms * c.steps + kWarp * c.warps() +
                          kVectorColumn * p.weight.columns * p.slots / outputs;
  const int steps_of_warp = c.tiles / c.teams * ceil_div(c.steps, c.splits);
  const double memory = kByte * experts * p.bytes();
  const double work = of_busiest * of_block;
  return std::sqrt(memory * memory + work * work) +
         waves * (kWaveLatency + kStepLatency * steps_of_warp);
}

}  // namespace

Config choose_config(const Gemv& p, int multiprocessors) {
  constexpr int kLeastWarps = 4;
  Config best = smallest_config(p);
  best.width = width_for(p, best);
  double least = std::numeric_limits<double>::infinity();
  const double experts = p.expected_experts();
  Config c = best;
  for (c.splits = 1; c.splits <= c.steps && c.parts() <= kMaxWarps; ++c.splits) {
    // One more split must spare the warps a step.
    if (c.splits > 1 && ceil_div(c.steps, c.splits) == ceil_div(c.steps, c.splits - 1)) continue;
    for (c.teams = ceil_div(kLeastWarps, c.parts()); c.warps() <= kMaxWarps; ++c.teams) {
      for (c.tiles = c.teams; c.tiles <= std::min(4 * c.teams, tiles_of(p)); c.tiles *= 2) {
        if (const double cost = cost_of(p, experts, c, multiprocessors); cost < least) {
          best = c;
          least = cost;
        }
      }
    }
  }
  return best;
}

}  // namespace sm90

double Gemv::expected_experts() const {
  if (!expert_ids) return 1;
  const double routed = repeats * terms - shared;
  const double unchosen = std::max(1 - routed / std::max(experts - shared, 1), 0.0);
  return experts - (experts - shared) * std::pow(unchosen, 1.0 * slots / (repeats * terms));
}

bool Gemv::fits() const {
  using namespace sm90;
  if (slots == 0 || experts == 0 || weight.rows == 0 || weight.columns == 0) return false;
  if (slots > (expert_ids ? kMaxSlots : kMaxWidth) || terms > kMaxWarps) return false;
  // A lane has two neighbouring rows, and loads their scales as one.
  const auto by_pairs = [&](const Matrix& of_groups) {
    return !of_groups || of_groups.rows_aligned(2 * size_of(of_groups.dtype));
  };
  // A vector comes in copies of 16 bytes, none of which may pass its end.
  const bool is_readable =
      storage == Storage::packed
          ? weight.columns % 8 == 0 && by_pairs(weight.scales) && by_pairs(weight.zeros)
          : weight.columns % (128 / bits()) == 0;
  // Offsets within a matrix have 32 bits.
  const auto is_near = [&](const Matrix& stack, std::int64_t lines, std::int64_t length) {
    const auto [down, across] = std::pair{stack.stride[kRowAxis], stack.stride[kColumnAxis]};
    return down >= 0 && across >= 0 &&
           (lines * down + length * across) * size_of(stack.dtype) <= Product::kMaxExtent;
  };
  const bool has_groups = storage == Storage::packed;
  const int groups = ceil_div(weight.columns, has_groups ? weight.group_size : kScaleBlock);
  if (!is_near(weight.codes, weight.rows, weight.columns) ||
      !is_near(weight.zeros, groups, weight.rows) ||
      !(has_groups ? is_near(weight.scales, groups, weight.rows)
                   : is_near(weight.scales, ceil_div(weight.rows, kScaleBlock), groups)))
    return false;
  return is_readable && weight.rows % (gating == GateLayout::concat ? 4 : 2) == 0 &&
         weight.codes.rows_aligned(16) && in.rows_aligned(16) && size_of(in.dtype) == 2 &&
         tiles_of(*this) <= kMaxGridRows && weight.columns <= int{kSharedBytes} &&
         smallest_config(*this).shared_bytes() <= kSharedBytes - (32 << 10);
}

}  // namespace merganser::matmul::gemv
