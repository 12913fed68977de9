#include "gemm/mainloop/sm90/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "gemm/mainloop/sm90/config.h"

namespace merganser::matmul::sm90 {
namespace {

// The constants are microseconds, or shares by which something is slower. They are a fit to an
// H100's times for the likelier tilings of some 500 layer shapes.

// A K tile's MMAs: for each element, each row of the tile and each row that the block loads itself.
constexpr double kProduct = 1.39e-5;
constexpr double kRow = 0.00012;
constexpr double kTraffic = 4e-5;
constexpr double kPower = 0.359;  // with the whole card busy

// A K tile's loads: for each row that arrives, for the loading thread, and for each byte from L2.
constexpr double kLoad = 0.00105;
constexpr double kLoadFloor = 0.115;
constexpr double kBox = 0.0276;
constexpr double kL2 = 1.27e-7;
constexpr double kReused = 0.57;        // of that, for an operand small enough to stay in L2
constexpr double kMisaligned = 0.0741;  // transposed boxes straddle lines
constexpr double kCross = 0.0349;       // the cluster multicasts the smaller operand

// An epilogue: for each element, and for ending in half a strip.
constexpr double kStore = 4.58e-5;
constexpr double kOddTile = 1.12;

// A byte from memory: for the card, and for one block.
constexpr double kDram = 2.82e-7;
constexpr double kPerBlock = 8.92e-6;
constexpr double kNarrowRows = 0.038;  // a block reads only 128 bytes of each row

// Split-K: once, for each element and for each block. And multicast.
constexpr double kSplitFixed = 0.291;
constexpr double kSplitElement = 0.000188;
constexpr double kSplitEach = 0.349;
constexpr double kMulticast = 0.619;

// A cluster lies within one group of SMs, so the larger ones leave some SMs over.
constexpr std::array<double, kMaxClusterBlocks + 1> kUsableShare{0,    1,    1,   0.89, 0.91,
                                                                 0.84, 0.78, 0.8, 0.91};

// A maximum with soft corners, for limits that are near each other add a little.
double slowest(auto... times) {
  const auto eighth_power = [](double x) { return (x * x) * (x * x) * ((x * x) * (x * x)); };
  return std::sqrt(std::sqrt(std::sqrt((eighth_power(times) + ...))));
}

}  // namespace

double resident_clusters(int blocks, double multiprocessors) {
  return std::max(std::floor(multiprocessors * kUsableShare[blocks] / blocks), 1.0);
}

CostModel::CostModel(const Product& p, int multiprocessors)
    : m_(p.m),
      n_(p.n),
      batches_(static_cast<double>(p.batches[0]) * p.batches[1]),
      k_tiles_(ceil_div(p.k, kTileKBytes / size_of(p.a.dtype))),
      bytes_(batches_ *
             ((m_ + n_) * p.k * size_of(p.a.dtype) + m_ * n_)),  // L2 holds back some of the output
      multiprocessors_(multiprocessors),
      a_transposed_(major_of(p.a, p.m, p.k) == Major::mn),
      b_transposed_(major_of(p.b, p.n, p.k) == Major::mn) {}

double CostModel::cluster_tiles(const Tiling& t) const {
  return batches_ * std::ceil(m_ / (t.rows * t.cluster_rows)) *
         std::ceil(n_ / (t.columns * t.cluster_columns));
}

bool CostModel::may_split(const Tiling& t) const {
  return t.cluster_blocks() <= kMaxClusterBlocks && t.columns % 32 == 0 &&
         2 * t.splits <= k_tiles_ &&
         cluster_tiles(t) <= resident_clusters(t.cluster_blocks(), multiprocessors_);
}

// `load` is the share of the card that is busy, over the whole product.
double CostModel::k_tile_time(const Tiling& t, double busy_blocks, double load) const {
  const double a_rows = a_transposed_ ? t.rows : std::min<double>(t.rows, std::ceil(m_ / 8) * 8);
  const double b_rows =
      b_transposed_ ? ceil_div(t.columns, kWarpgroupRows) * kWarpgroupRows : t.columns;
  const double boxes =
      std::max(a_transposed_ ? std::ceil(a_rows / kWarpgroupRows / t.cluster_columns) : 1,
               b_transposed_ ? std::ceil(b_rows / kWarpgroupRows / t.cluster_rows) : 1);
  // Neighbouring blocks outside any cluster have their requests for the same rows merged.
  const bool stacked = m_ > t.rows;
  const int b_readers = t.cluster_blocks() == 1 && stacked ? 2 : t.cluster_rows;
  const auto weight = [](double size, double other) {
    return kReused + (1 - kReused) * std::min(size / other, 1.0);
  };
  const double l2_rows =
      a_rows / t.cluster_columns * weight(m_, n_) + b_rows / b_readers * weight(n_, m_);

  const double slower = (b_transposed_ && t.columns % 64 != 0 ? kMisaligned : 0) +
                        (t.cluster_columns > 1 && stacked && n_ > m_ ? kCross : 0);
  const double products = kProduct * t.rows * t.columns + kRow * t.rows +
                          kTraffic * (a_rows / t.cluster_columns + b_rows / t.cluster_rows);
  return (1 + slower) * slowest(products * (1 + kPower * load), kLoad * (a_rows + b_rows),
                                kLoadFloor + kBox * boxes,
                                kL2 * kTileKBytes * l2_rows * busy_blocks);
}

double CostModel::microseconds(const Tiling& t) const {
  const double all = cluster_tiles(t);
  const double resident = resident_clusters(t.cluster_blocks(), multiprocessors_);
  const double waves = std::ceil(all / resident);
  const double busy_blocks = std::min(all, resident) * t.cluster_blocks();
  const double load = all * t.cluster_blocks() / (multiprocessors_ * waves);

  const double elements = std::min<double>(m_, t.rows) * t.columns;
  const double epilogue = kStore * elements / t.splits + (t.columns % 32 != 0 ? kOddTile : 0);
  const double compute =
      waves * (std::ceil(k_tiles_ / t.splits) * k_tile_time(t, busy_blocks, load) + epilogue);
  const double narrow = b_transposed_ && t.columns <= kWarpgroupRows ? kNarrowRows : 0;
  const double memory = bytes_ * slowest(kDram, kPerBlock / busy_blocks) * (1 + narrow) + epilogue;
  const double splitting =
      t.splits > 1 ? kSplitFixed + kSplitElement * elements + kSplitEach * t.splits : 0;
  return slowest(compute, memory) + splitting + kMulticast * (t.multicast_blocks() - 1);
}

}  // namespace merganser::matmul::sm90
