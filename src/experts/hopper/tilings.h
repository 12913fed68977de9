#pragma once

#include <array>

#include "experts/hopper/division.h"

// The tiles that the grouped Hopper kernel is built for, and the choice among them.
namespace merganser::experts::hopper {

using matmul::hopper::TileShape;

inline constexpr auto kTiles =
    std::to_array<TileShape>({{128, 256}, {128, 128}, {64, 128}, {64, 64}});
// A block of 128 columns has one scale, so a tile with a gate and an up is 256 wide.
inline constexpr auto kFloat8Tiles = std::to_array<TileShape>({{128, 256}, {64, 256}});

// product.tiling if that is set. The host cannot see the groups, so it goes by their mean size.
MERGANSER_API Tiling choose_tiling(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                                   int multiprocessors);

MERGANSER_API Division divide(const GroupedProduct& grouped, const Tiling& tiling);

// However the rows fall into groups, there are no more units of work than this.
MERGANSER_API std::int64_t most_units(const GroupedProduct& grouped, const Tiling& tiling);

}  // namespace merganser::experts::hopper
