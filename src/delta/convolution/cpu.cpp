// The sums as written. Each channel is a convolution of its own, and one task.
#include <array>
#include <limits>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "delta/common/cpu_math.h"
#include "delta/convolution/problem.h"

namespace merganser::delta::convolution {
namespace {

using cpu::load;
using cpu::store;

// One channel of one sequence.
class Signal {
 public:
  Signal(const Inputs& p, const Sequence& sequence, int channel)
      : p_(p), channel_(channel), values_(p.taps - 1 + sequence.length) {
    for (int position = 1 - p.taps; position < sequence.length; ++position) {
      const View<1> source = p.input_at(sequence, position);
      values_[p.taps - 1 + position] = source ? load(source, channel) : 0;
    }
  }

  // What a tap meets when the filter ends at a position.
  [[nodiscard]] float under(int tap, int position) const { return values_[position + tap]; }

  [[nodiscard]] float filtered(int position) const {
    float sum = p_.bias ? load(p_.bias, channel_) : 0;
    for (int tap = 0; tap < p_.taps; ++tap)
      sum += load(p_.weight, channel_, tap) * under(tap, position);
    return sum;
  }

 private:
  const Inputs& p_;
  int channel_;
  std::vector<float> values_;  // the initial state, and then the tokens
};

void store_outputs(const Inputs& p, const Signal& signal, const Sequence& sequence, int channel,
                   const View<3>& out) {
  for (int position = 0; position < sequence.length; ++position) {
    const float sum = signal.filtered(position);
    store(p.silu ? sum * sigmoid(sum) : sum, out, sequence.batch, sequence.first_token + position,
          channel);
  }
}

// The final state takes all of the signal but the first `dropped` positions.
void convolve(const Inputs& p, const Sequence& sequence, int channel, const View<3>& out,
              const View<3>& final_state, int dropped) {
  const Signal signal(p, sequence, channel);
  store_outputs(p, signal, sequence, channel, out);
  for (int entry = 0; entry < p.taps - 1 + sequence.length - dropped; ++entry)
    store(signal.under(entry, dropped), final_state, sequence.slot, entry, channel);
}

struct FilterGradient {
  std::array<double, kMaxTaps> taps{};
  double bias = 0;
};

void differentiate(const BackwardProblem& p, const Sequence& sequence, int channel,
                   FilterGradient& filter) {
  const Signal signal(p, sequence, channel);
  const int history = p.taps - 1;
  std::vector<float> gradient(history + sequence.length);  // of the signal
  for (int position = 0; position < sequence.length; ++position) {
    float upstream = load(p.grad_out, sequence.batch, sequence.first_token + position, channel);
    if (p.silu) {
      const float sum = signal.filtered(position);
      const float gate = sigmoid(sum);
      upstream *= gate * (1 + sum * (1 - gate));
    }
    filter.bias += upstream;
    for (int tap = 0; tap < p.taps; ++tap) {
      filter.taps[tap] += upstream * signal.under(tap, position);
      gradient[position + tap] += upstream * load(p.weight, channel, tap);
    }
  }
  for (int entry = 0; p.grad_final_state && entry < history; ++entry)
    gradient[sequence.length + entry] += load(p.grad_final_state, sequence.slot, entry, channel);
  for (int position = -history; position < sequence.length; ++position) {
    if (const View<1> target = p.at(p.grad_x, p.grad_initial_state, sequence, position))
      store(gradient[history + position], target, channel);
  }
}

void zero_tokens(const View<3>& values, int batch, int begin, int end, int channel) {
  for (int token = begin; token < end; ++token) store(0.0F, values, batch, token, channel);
}

void zero_padding(const WholeSequences& p, const View<3>& values, int channel) {
  if (!p.cu_seqlens) return;
  zero_tokens(values, 0, 0, p.boundary(0), channel);
  zero_tokens(values, 0, p.boundary(p.sequences), p.tokens, channel);
}

void for_each_channel(const Inputs& p, const auto& body) {
  parallel_for(p.channels, 10.0 * p.batches * p.tokens * p.channels * p.taps,
               [&](std::int64_t channel) { body(static_cast<int>(channel)); });
}

}  // namespace

void run_cpu(const ForwardProblem& p, const Context& /*context*/) {
  if (p.has_bad_boundary())
    return p.poison(p.out, {0, p.tokens}, p.final_state, 0, 1, {0, p.channels});
  for_each_channel(p, [&](int channel) {
    zero_padding(p, p.out, channel);
    for (int index = 0; index < p.sequences; ++index) {
      const Sequence sequence = p.sequence(index);
      convolve(p, sequence, channel, p.out, p.final_state, sequence.length);
    }
  });
}

void run_cpu(const BackwardProblem& p, const Context& /*context*/) {
  const bool poisoned = p.has_bad_boundary();
  if (poisoned) p.poison(p.grad_x, {0, p.tokens}, p.grad_initial_state, 0, 1, {0, p.channels});
  for_each_channel(p, [&](int channel) {
    FilterGradient filter;
    if (poisoned) {
      filter.bias = std::numeric_limits<double>::quiet_NaN();
      filter.taps.fill(filter.bias);
    } else {
      zero_padding(p, p.grad_x, channel);
      for (int index = 0; index < p.sequences; ++index)
        differentiate(p, p.sequence(index), channel, filter);
    }
    for (int tap = 0; tap < p.taps; ++tap)
      store(static_cast<float>(filter.taps[tap]), p.grad_weight, channel, tap);
    if (p.grad_bias) store(static_cast<float>(filter.bias), p.grad_bias, channel);
  });
}

void run_cpu(const PrefillProblem& p, const Context& /*context*/) {
  const ForwardProblem whole = p.from_zero();
  if (whole.has_bad_boundary()) {
    fill_all_nan({}, p.out, 1, p.tokens, p.channels);
    for (int index = 0; index < whole.sequences; ++index) p.poison(index, {0, p.channels}, {});
    return;
  }
  const std::vector<bool> faulty = poison_faulty_rows(p);
  for_each_channel(p, [&](int channel) {
    zero_padding(whole, p.out, channel);
    Inputs inputs = static_cast<const Inputs&>(p);
    for (int index = 0; index < whole.sequences; ++index) {
      if (faulty[index]) continue;
      const Sequence sequence = p.sequence(index);
      inputs.initial_state = p.history(sequence);
      const Signal signal(inputs, sequence, channel);
      const auto keep = [&](std::int64_t slot, int position) {
        for (int entry = 0; slot != kNoSlot && entry < p.taps - 1; ++entry)
          store(signal.under(entry, position), p.initial_state, slot, entry, channel);
      };
      store_outputs(p, signal, sequence, channel, p.out);
      if (p.slots.checkpoints.wanted) keep(p.slots.checkpoint(index), p.slots.offset(index));
      keep(p.slots.last(index), sequence.length);
    }
  });
}

void run_cpu(const Ragged<DecodeProblem>& p, const Context& /*context*/) {
  const auto fill = [&](int token, bool is_nan) {
    for (int channel = 0; channel < p.channels; ++channel)
      store(is_nan ? std::numeric_limits<float>::quiet_NaN() : 0, p.out, 0, token, channel);
  };
  if (p.empty() || !begin_rows(p, fill)) return;
  const std::vector<bool> faulty = poison_faulty_rows(p);
  for_each_channel(p, [&](int channel) {
    Inputs inputs = static_cast<const Inputs&>(p);
    for (int row = 0; row < p.batches; ++row) {
      const Sequence sequence = p.sequence(row, p.span(row));
      if (sequence.is_padding()) {
        zero_tokens(p.out, sequence.batch, 0, sequence.length, channel);
      } else if (sequence.length > 0 && !faulty[row]) {
        inputs.initial_state = p.states_from(p.slots.last_accepted(row).column);
        convolve(inputs, sequence, channel, p.out, p.initial_state,
                 p.speculative ? 1 : sequence.length);
      }
    }
  });
}

}  // namespace merganser::delta::convolution
