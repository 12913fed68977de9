#pragma once

#include <cstddef>

#include "merganser/export.h"

namespace merganser::device {

// Of a block, static and dynamic together, on an RTX card.
inline constexpr std::size_t kPortableSharedBytes = 101'376;

// Each throws Unsupported, for a launch that passes its tier's limits, or the card's.
[[noreturn]] MERGANSER_API void refuse_as_not_portable(std::size_t shared_bytes,
                                                       int cluster_blocks);
[[noreturn]] MERGANSER_API void refuse_as_too_large(std::size_t shared_bytes, int cluster_blocks);

}  // namespace merganser::device
