#pragma once

#include <array>
#include <span>
#include <string_view>

#include "gemm/common/product.h"

// The tiles that the Hopper kernel is built for, and the choice among them.
namespace merganser::matmul::sm90 {

inline constexpr int kTileKBytes = 128;  // of each row of an operand, in a stage
inline constexpr int kWarpgroupRows =
    64;  // of a warpgroup's accumulator, and of a transposed operand's box

struct TileShape {
  int rows;
  int columns;
};

// clang-format off
inline constexpr auto kAllTiles = std::to_array<TileShape>({
    {128, 256}, {192, 192}, {128, 224}, {128, 192}, {128, 176}, {128, 160},
    {128, 144}, {128, 128}, {128, 112}, {128, 96},  {128, 80},  {128, 64},
    {64, 256},  {64, 192},  {64, 128},  {64, 64},   {64, 32},
});
// clang-format on

// For float8, and for epilogues that are rare or long.
inline constexpr auto kFewTiles = std::to_array<TileShape>({{128, 256}, {128, 128}, {64, 128}});

// A Fusion::backward holds twice the values, and has no registers for the widest tile.
inline constexpr auto kBackwardTiles =
    std::to_array<TileShape>({{128, 192}, {128, 128}, {64, 128}});

inline constexpr int kMaxClusterBlocks = 8;

// From "<rows>x<columns>", which ":<blocks along M>x<along N>x<along K>" may follow for a cluster.
// `name` is the option's.
Tiling parse_tiling(const Check& check, std::optional<std::string_view> option,
                    std::string_view name = "tiling");

// Why a kernel that is built for `tiles` cannot follow product.tiling, if that is set.
MERGANSER_API Refusal tiling_refusal(const Product& product, std::span<const TileShape> tiles);

// product.tiling if that is set, and else the one that the cost model expects to be fastest.
MERGANSER_API Tiling choose_tiling(const Product& product, std::span<const TileShape> tiles,
                                   int multiprocessors, int max_cluster_blocks = kMaxClusterBlocks);
// The same for the card, or the partition of it, on which the context's stream runs.
MERGANSER_API Tiling choose_tiling(const Product& product, std::span<const TileShape> tiles,
                                   const Context& context);

// Those that the built-in kernel for this call has.
std::span<const TileShape> tiles_for(const Product& product, const Fusion& fusion);

}  // namespace merganser::matmul::sm90
