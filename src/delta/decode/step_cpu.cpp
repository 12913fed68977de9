// The three stages in turn: the convolution, the decode operator, and the gated norm.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "core/scalar.h"
#include "delta/common/cpu_math.h"
#include "delta/decode/problem.h"

namespace merganser::delta::decode {
namespace {

using cpu::load;
using cpu::store;

using Step = Ragged<StepProblem>;

// A contiguous intermediate of [B, T, channels], indexed as the call's own tokens are.
class Buffer {
 public:
  Buffer(const Step& p, int channels, DType dtype)
      : bytes_(std::size_t{1} * (p.packing.packed ? 1 : p.batches) * p.packing.tokens * channels *
               size_of(dtype)),
        batch_tokens_(p.packing.packed ? 1 : p.tokens),
        channels_(channels),
        dtype_(dtype) {}

  // Its channels from `first` on, as heads of `size`.
  View<4> heads(int first, int size) {
    View<4> view;
    view.data = bytes_.data() + std::int64_t{first} * size_of(dtype_);
    view.dtype = dtype_;
    std::ranges::copy(std::array<std::int64_t, 4>{batch_tokens_ * channels_, channels_, size, 1},
                      view.stride);
    return view;
  }

 private:
  std::vector<std::byte> bytes_;
  std::int64_t batch_tokens_, channels_;
  DType dtype_;
};

void convolve_row(const Step& p, int row, const View<4>& out) {
  const auto [origin, length] = p.span(row);
  const std::int64_t slot = p.slots.slot(row);
  const int first = p.slots.last_accepted(row).column;
  const int dropped = p.is_speculative() ? 1 : length;
  const int history = p.conv_width - 1;
  std::vector<float> x(history + length);
  for (int channel = 0; channel < p.channels(); ++channel) {
    for (int i = 0; i < history; ++i) x[i] = load(p.conv_state, slot, first + i, channel);
    for (int token = 0; token < length; ++token) {
      x[history + token] = load(p.qkv, origin, token, channel);
      float sum = p.conv_bias ? load(p.conv_bias, channel) : 0;
      for (int w = 0; w < p.conv_width; ++w) sum += load(p.conv_weight, channel, w) * x[token + w];
      store(sum * sigmoid(sum), out, origin, token, 0, channel);
    }
    for (int i = dropped; i < history + length; ++i)
      store(x[i], p.conv_state, slot, i - dropped, channel);
  }
}

void normalise_head(const Step& p, const View<4>& in, int row, int token, int head) {
  const int origin = p.span(row).origin;
  float squares = 0;
  for (int j = 0; j < p.value_size; ++j) {
    const float x = load(in, origin, token, head, j);
    squares += x * x;
  }
  const float factor = 1 / std::sqrt(squares / static_cast<float>(p.value_size) + p.eps);
  const bool is_padding = p.slots.source(row) == kNoSlot;
  for (int j = 0; j < p.value_size; ++j) {
    const float gate = load(p.norm_gate, origin, token, head, j);
    const float opening = sigmoid(gate) * (p.gate_activation == GateActivation::silu ? gate : 1);
    const float value =
        load(in, origin, token, head, j) * factor * load(p.norm_weight, j) * opening;
    store(is_padding ? 0 : value, p.out, origin, token, head, j);
  }
}

}  // namespace

void run_cpu(const Step& problem, const Context& context) {
  const auto fill = [&](int token, bool is_nan) { fill_token(problem, token, is_nan); };
  if (problem.empty() || !begin_rows(problem, fill)) return;
  Buffer convolved(problem, problem.channels(), problem.qkv.dtype);
  const std::vector<bool> faulty = poison_faulty_rows(problem);
  for (int row = 0; row < problem.batches; ++row) {
    if (!faulty[row] && problem.slot_uses().source(row) != kNoSlot)
      convolve_row(problem, row, convolved.heads(0, problem.channels()));
  }

  Buffer recalled(problem, problem.heads * problem.value_size, DType::float32);
  Ragged<DecodeProblem> recurrence{static_cast<const DecodeProblem&>(problem), problem.packing};
  recurrence.q = convolved.heads(0, problem.key_size);
  recurrence.k = convolved.heads(problem.first_k(), problem.key_size);
  recurrence.v = convolved.heads(problem.first_v(), problem.value_size);
  recurrence.out = recalled.heads(0, problem.value_size);
  run_cpu(recurrence, context);

  for (int row = 0; row < problem.batches; ++row) {
    if (faulty[row]) continue;
    for (int token = 0; token < problem.span(row).length; ++token) {
      for (int head = 0; head < problem.heads; ++head)
        normalise_head(problem, recurrence.out, row, token, head);
    }
  }
}

}  // namespace merganser::delta::decode
