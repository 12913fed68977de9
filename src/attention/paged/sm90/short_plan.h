#pragma once

#include "attention/paged/problem.h"

// Which calls take short_kernel.cu. There, each key head of each request is one tile.
namespace merganser::attention::paged::sm90 {

inline constexpr int kShortTileRows = 16;

// The blocks of a cluster: as many as have a multiprocessor each.
int short_splits(const Problem& problem, int multiprocessors);

// The most keys that a tile can see. The host knows no lengths, but it knows the table's width.
int most_tile_keys(const Problem& problem);

// Up to so many, a cluster for each tile is faster than even shares. A request cannot use the
// blocks of shorter ones, so the longest must take few steps.
int most_short_keys(const Problem& problem);

// Whether that holds at any lengths that the table allows.
bool is_short(const Problem& problem);

// Or whether it is worth the kernel's look at them.
bool may_be_short(const Problem& problem);

void run_short(const Problem& problem, const Context& context);

}  // namespace merganser::attention::paged::sm90
