#pragma once

#include "attention/paged/problem.h"

// Which calls take short_kernel.cu. There, each key head of each request is one tile.
namespace merganser::attention::paged::sm90 {

inline constexpr int kShortTileRows = 16;

// The blocks of a cluster: as many as have a multiprocessor each.
int short_splits(const Problem& problem, int multiprocessors);

// The most keys that a tile can see. The host knows no lengths, but it knows the table's width.
int most_tile_keys(const Problem& problem);

// Whether a cluster for each tile is faster than even shares. A request cannot use the blocks of
// shorter ones, so this holds only while the longest that the table allows takes few steps.
bool is_short(const Problem& problem);

void run_short(const Problem& problem, const Context& context);

}  // namespace merganser::attention::paged::sm90
