#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/boundaries.h"
#include "core/host_device.h"
#include "core/view.h"
#include "delta/common/prefill_slots.h"
#include "delta/common/ragged.h"
#include "delta/common/slot_faults.h"
#include "merganser/context.h"

// The convolution's checked arguments, and where its sequences lie. A *row* counts tokens through
// all batches. A *position* counts from the start of a sequence, and is negative in its state.
namespace merganser::delta::convolution {

inline constexpr int kMaxTaps = 4;
inline constexpr int kHistory = kMaxTaps - 1;

struct Sequence {
  static constexpr int kPadding = -1;

  int slot;  // of its state
  int batch;
  int first_token;
  int length;

  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_padding() const { return slot == kPadding; }
};

// The channels at [first, second].
MERGANSER_HOST_DEVICE inline View<1> channels_at(const View<3>& view, int first, int second) {
  View<1> channels;
  channels.data =
      static_cast<std::byte*>(view.data) + view.offset(first, second) * size_of(view.dtype);
  channels.stride[0] = view.stride[2];
  channels.dtype = view.dtype;
  return channels;
}

struct Inputs {
  View<3> x;
  View<2> weight;
  View<1> bias;
  View<3> initial_state;
  int batches;
  int tokens;
  int channels;
  int taps;
  bool silu;

  // The channels at a negative position. Absent if `states` is, or does not reach that far back.
  [[nodiscard]] MERGANSER_HOST_DEVICE View<1> in_state(const View<3>& states,
                                                       const Sequence& sequence,
                                                       int position) const {
    const int entry = position + taps - 1;
    return states && entry >= 0 ? channels_at(states, sequence.slot, entry) : View<1>();
  }

  // The channels at any position of x and its initial states, or of their gradients.
  [[nodiscard]] MERGANSER_HOST_DEVICE View<1> at(const View<3>& values, const View<3>& states,
                                                 const Sequence& sequence, int position) const {
    if (position < 0) return in_state(states, sequence, position);
    return channels_at(values, sequence.batch, sequence.first_token + position);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE View<1> input_at(const Sequence& sequence,
                                                       int position) const {
    return at(x, initial_state, sequence, position);
  }
};

struct WholeSequences : Inputs {
  View<1> cu_seqlens;
  int sequences;

  [[nodiscard]] MERGANSER_HOST_DEVICE int rows() const { return batches * tokens; }

  [[nodiscard]] MERGANSER_HOST_DEVICE int first_row(const Sequence& sequence) const {
    return sequence.batch * tokens + sequence.first_token;
  }

  // If so, the functions below are not to be used.
  [[nodiscard]] MERGANSER_HOST_DEVICE bool has_bad_boundary(int first = 0, int step = 1) const {
    return merganser::has_bad_boundary(cu_seqlens, sequences, tokens, first, step);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE int boundary(int index) const {
    return static_cast<int>(load_index(cu_seqlens, index));
  }

  // NaN for some channels of some rows, and of every `step`-th state from `first` on.
  MERGANSER_HOST_DEVICE void poison(const View<3>& values, Interval rows, const View<3>& states,
                                    int first, int step, Interval part) const {
    fill_nan({}, values, 0, rows, part);
    for (std::int64_t index = first; index < sequences; index += step)
      fill_nan({}, states, index, Interval{0, taps - 1}, part);
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Sequence sequence(int index) const {
    if (!cu_seqlens) return {index, index, 0, tokens};
    const int begin = boundary(index);
    return {index, 0, begin, boundary(index + 1) - begin};
  }

  // The sequence, or the stretch of padding, around a row.
  [[nodiscard]] MERGANSER_HOST_DEVICE Sequence sequence_around(int row) const {
    if (!cu_seqlens) return sequence(row / tokens);
    int low = -1;
    int high = sequences + 1;
    int begin = 0;
    int end = tokens;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      const int token = boundary(middle);
      if (token <= row) {
        low = middle;
        begin = token;
      } else {
        high = middle;
        end = token;
      }
    }
    return {low >= 0 && low < sequences ? low : Sequence::kPadding, 0, begin, end - begin};
  }
};

struct ForwardProblem : WholeSequences {
  View<3> out;
  View<3> final_state;
};

struct BackwardProblem : WholeSequences {
  View<3> grad_out;
  View<3> grad_final_state;
  View<3> grad_x;
  View<2> grad_weight;
  View<1> grad_bias;
  View<3> grad_initial_state;
};

// Its initial states are the pool, which also takes the final ones.
struct PrefillProblem : Inputs {
  View<3> out;
  PrefillSlots slots;

  // Its slot is the one that it starts from, which may be none.
  [[nodiscard]] MERGANSER_HOST_DEVICE Sequence sequence(int index) const {
    const auto [begin, end] = slots.tokens(index);
    return {static_cast<int>(slots.source(index)), slots.packing.packed ? 0 : index, begin,
            end - begin};
  }

  // The pool, or for a sequence that starts from zero, nothing.
  [[nodiscard]] MERGANSER_HOST_DEVICE View<3> history(const Sequence& sequence) const {
    return sequence.slot == kNoSlot ? View<3>() : initial_state;
  }

  // The same sequences, with no states.
  [[nodiscard]] ForwardProblem from_zero() const {
    Inputs inputs = static_cast<const Inputs&>(*this);
    inputs.initial_state = {};
    return {{inputs, slots.packing.cu_seqlens, slots.rows}, out, {}};
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE PrefillSlots slot_uses() const { return slots; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int width() const { return channels; }

  MERGANSER_HOST_DEVICE void poison(int index, Interval part, Team team) const {
    fill_nan(team, out, sequence(index).batch, slots.tokens(index), part);
    for (int column = 0; column < slots.writes_per_row(); ++column) {
      if (const std::int64_t slot = slots.written(index, column); slot != kNoSlot)
        fill_nan(team, initial_state, slot, Interval{0, taps - 1}, part);
    }
  }
};

// Likewise.
struct DecodeProblem : Inputs {
  View<3> out;
  Slots slots;
  int columns;       // of the pool
  bool speculative;  // then a state moves on by one token, and all the new ones follow it

  [[nodiscard]] bool empty() const { return batches == 0 || tokens == 0 || channels == 0; }
  [[nodiscard]] MERGANSER_HOST_DEVICE RowSpan span(int row) const { return {row, tokens}; }

  [[nodiscard]] MERGANSER_HOST_DEVICE Sequence sequence(int row, RowSpan span) const {
    static_assert(Sequence::kPadding == kNoSlot);
    return {static_cast<int>(slots.slot(row)), span.origin, 0, span.length};
  }

  // The pool, from a column on.
  [[nodiscard]] MERGANSER_HOST_DEVICE View<3> states_from(int column) const {
    View<3> states = initial_state;
    states.data = channels_at(initial_state, 0, column).data;
    return states;
  }

  [[nodiscard]] MERGANSER_HOST_DEVICE Slots slot_uses() const { return slots; }
  [[nodiscard]] MERGANSER_HOST_DEVICE int width() const { return channels; }

  MERGANSER_HOST_DEVICE void poison(int batch, Interval part, Team team) const {
    fill_nan(team, out, batch, Interval{0, tokens}, part);
    fill_nan(team, initial_state, slots.slot(batch), Interval{0, columns}, part);
  }
};

// On a GPU the rows are cut into equal *segments*, whatever sequences they hold, and a thread
// slides over one with a few channels.
//
// As many segments as are worth starting. They also share out the states, so each sequence counts.
inline int useful_segments(const WholeSequences& problem) {
  constexpr int kShortestSegment = 16;
  return std::max({ceil_div(problem.rows(), kShortestSegment), problem.sequences, 1});
}

// In the backward pass, each segment leaves float32 sums [kFilterGradients, D] in the workspace:
// the taps' gradients, and then the bias's.
inline constexpr int kFilterGradients = kMaxTaps + 1;

inline int max_backward_segments(const WholeSequences& problem) {
  constexpr int kChannelsThatFillAnyCard = 3 << 18;
  return std::clamp(kChannelsThatFillAnyCard / std::max(problem.channels, 1), 1,
                    useful_segments(problem));
}

inline std::size_t partials_bytes(const WholeSequences& problem) {
  return sizeof(float) * max_backward_segments(problem) * kFilterGradients * problem.channels;
}

void run_cpu(const ForwardProblem& problem, const Context& context);
void run_cpu(const BackwardProblem& problem, const Context& context);
void run_cpu(const PrefillProblem& problem, const Context& context);
void run_cpu(const Ragged<DecodeProblem>& problem, const Context& context);
void run_sm80(const ForwardProblem& problem, const Context& context);
void run_sm80(const BackwardProblem& problem, const Context& context);
void run_sm80(const PrefillProblem& problem, const Context& context);
void run_sm80(const Ragged<DecodeProblem>& problem, const Context& context);

}  // namespace merganser::delta::convolution
