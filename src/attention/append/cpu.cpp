#include "attention/common/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "attention/append/problem.h"
#include "core/parallel.h"

namespace merganser::attention::append {

void store_on_cpu(float x, const View<4>& cache, Slot slot, int head, int channel) {
  if (cache.dtype == DType::float8_e4m3fn) {
    *cache.at<std::uint8_t>(slot.page, slot.offset, head, channel) = saturated_e4m3(x);
  } else {
    cpu::store(x, cache, slot.page, slot.offset, head, channel);
  }
}

namespace {

void write_scaled_row(const auto& element, const View<4>& cache, Slot slot) {
  using Row = ScaledRow;
  std::array<std::uint8_t, Row::kBytes> bytes{};
  for (int first = 0; first < Row::kQuantized; first += Row::kGroup) {
    std::uint32_t amax = 0;
    for (int i = first; i < first + Row::kGroup; ++i)
      amax = std::max(amax, fp8::magnitude_bits(element(i)));
    const fp8::Quantizer quantizer(amax);
    for (int i = first; i < first + Row::kGroup; ++i) bytes[i] = quantizer.value(element(i));
    const float scale = quantizer.scale();
    std::memcpy(&bytes[Row::scale_byte(first)], &scale, sizeof(scale));
  }
  for (int i = Row::kQuantized; i < Row::kChannels; ++i) {
    const std::uint16_t bits = cpu::to_bfloat16(element(i));
    std::memcpy(&bytes[Row::wide_byte(i)], &bits, sizeof(bits));
  }
  for (int i = 0; i < Row::kBytes; ++i)
    *cache.at<std::uint8_t>(slot.page, slot.offset, 0, i) = bytes[i];
}

void write_token(const Transfer& transfer, float scale, int batch, int token, int head, Slot slot) {
  const auto element = [&](int i) {
    return cpu::load(transfer.tokens, batch, token, head, i) / scale;
  };
  if (transfer.has_scaled_rows()) return write_scaled_row(element, transfer.cache, slot);
  for (int i = 0; i < transfer.size; ++i) store_on_cpu(element(i), transfer.cache, slot, head, i);
}

}  // namespace

void run_on_cpu(const GeneralProblem& problem, const Context& /*context*/) {
  if (problem.empty()) return;
  const bool in_order = !problem.packed || boundaries_in_order(problem);
  // Threads take heads, so that of several tokens with one slot the last is left.
  const double cost = 1.0 * problem.all_tokens() * problem.heads * problem.keys.size;
  parallel_for(problem.heads, cost, [&](std::int64_t head) {
    for (int i = 0; i < problem.all_tokens(); ++i) {
      const SlotMapping& mapping = problem.mapping;
      const Slot slot =
          mapping.slots ? mapping.slot(mapping.number_of(i)) : problem.run_of(i).slot(i);
      if (slot.page < 0) continue;
      for (int which = 0; which < 2; ++which) {
        write_token(which == 0 ? problem.keys : problem.values,
                    in_order ? problem.scales[which].value() : NAN, i / problem.tokens,
                    i % problem.tokens, static_cast<int>(head), slot);
      }
    }
  });
}

}  // namespace merganser::attention::append
