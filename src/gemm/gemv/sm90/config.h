#pragma once

#include "core/divisor.h"
#include "gemm/gemv/problem.h"

namespace merganser::matmul::gemv::sm90 {

inline constexpr int kTileRows = 16;    // of a matrix: the M of an MMA
inline constexpr int kMaxWidth = 8;     // its N
inline constexpr int kStepBytes = 128;  // of each row, which a warp takes at once
inline constexpr int kMaxWarps = 32;    // of a block, and of a multiprocessor
inline constexpr int kMaxSlots = kWarpSize * kWarpSize;

// A block has `tiles` of the matrices' rows, and the slots of one row of the outputs or up to
// `width` that share a matrix. It has a warp for each team, term and split of K, and the teams take
// the tiles in turn.
struct Config {
  int width;
  int tiles;
  int teams;
  int terms;
  int splits;
  int steps;       // of a row
  int step_quads;  // of 16 bytes, in a step of a vector

  [[nodiscard]] MERGANSER_HOST_DEVICE int parts() const { return terms * splits; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int vectors() const { return terms * width; }
  [[nodiscard]] int warps() const { return teams * parts(); }

  // The padding puts neighbouring vectors in other banks.
  [[nodiscard]] MERGANSER_HOST_DEVICE int vector_quads() const { return steps * step_quads + 4; }
  // In shared memory, the vectors, a scale for each of their steps, and the warps' sums.
  [[nodiscard]] std::size_t shared_bytes() const {
    return std::size_t{1} * vectors() * (16 * std::size_t{1} * vector_quads() + 4 * (steps + 1)) +
           sizeof(float) * tiles * parts() * width * kTileRows;
  }
};

inline int tiles_of(const Gemv& gemv) { return ceil_div(gemv.weight.rows, kTileRows); }

MERGANSER_API Config choose_config(const Gemv& gemv, int multiprocessors);

}  // namespace merganser::matmul::gemv::sm90
