#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/check.h"
#include "core/variant.h"
#include "core/view.h"

namespace merganser::rotary {

// Which channels of a head turn, and by what angles.
struct Rotation {
  View<3> cos{}, sin{};  // [B, T, pairs], or [1, P, pairs] beside positions
  View<2> positions{};   // [B, T], optional
  std::int64_t table_rows = 0;
  std::int64_t size = 0;  // of a head
  std::int64_t offset = 0;
  std::int64_t pairs = 0;  // that turn
  bool interleaved = false;
  float direction = 1;  // -1 for the inverse

  struct Channels {
    std::int64_t first, second;
  };

  // Negative for a position outside the tables.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t table_row(std::int64_t batch,
                                                             std::int64_t token) const {
    if (!positions) return token;
    const std::int64_t position = load_index(positions, batch, token);
    return position < table_rows ? position : -1;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Channels turning(std::int64_t pair) const {
    if (interleaved) return {offset + 2 * pair, offset + 2 * pair + 1};
    return {offset + pair, offset + pairs + pair};
  }

  // The channel that is this far along among those that do not turn.
  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t still(std::int64_t index) const {
    return index < offset ? index : index + 2 * pairs;
  }
};

struct RotationArgs {
  const Tensor& cos;
  const Tensor& sin;
  const std::optional<Tensor>& positions;
  std::int64_t offset;
  bool interleaved;

  static RotationArgs of(const auto& args) {
    return {args.cos, args.sin, args.positions, args.offset, args.interleaved};
  }
};

// It checks the heads too, which are [B, T, H, D].
Rotation check_rotation(const Check& check, std::string_view name, const Tensor& heads,
                        const RotationArgs& args);
// Under MERGANSER_CHECK=1.
void check_positions(const Check& check, const RotationArgs& args, const Context& context);

// Whether a HeadSlice can take it.
Refusal slice_refusal(const Rotation& rotation);

void turn_on_cpu(const Rotation& rotation, std::int64_t batch, std::int64_t token,
                 std::span<float> head);

}  // namespace merganser::rotary
