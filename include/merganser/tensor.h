#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "merganser/export.h"

namespace merganser {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  int32,
  int64,
  float8_e4m3fn,
  uint8,
  int8,
  boolean
};

constexpr int size_of(DType dtype) {
  if (dtype >= DType::float8_e4m3fn) return 1;
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 2;
  return dtype == DType::int64 ? 8 : 4;
}

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.type = DeviceType::cuda, .index = index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A view of memory that the caller owns. Strides count elements.
struct MERGANSER_API Tensor {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  Tensor() = default;

  /// With no strides, the view is contiguous and row-major.
  Tensor(void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
         std::span<const std::int64_t> strides = {});

  Tensor(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
         std::initializer_list<std::int64_t> strides = {})
      : Tensor(data, dtype, device, std::span(shape), std::span(strides)) {}

  [[nodiscard]] std::int64_t numel() const;
};

}  // namespace merganser
