#pragma once

#include "gemm/epilogue/steps.cuh"
#include "gemm/epilogue/strip_io.cuh"

// The epilogues that carry out a Fusion.
namespace merganser::matmul {

struct ForwardEpilogue {
  Destination out;
  Destination pre_activation;
  Affine affine;
  Activation activation;
  GateLayout layout;
  GateClamp clamp;
  bool has_affine;
  bool is_gated;
  bool only_rounds;

  ForwardEpilogue(const Product& p, const Fusion& f, Tier tier)
      : out(f.out, p, f.gating ? p.n / 2 : p.n, tier),
        pre_activation(f.pre_activation, p, p.n, tier),
        affine(f.affine),
        activation(f.activation),
        layout(f.gating.value_or(GateLayout::concat)),
        clamp(f.clamp()),
        has_affine(!affine.is_identity()),
        is_gated(f.gating.has_value()),
        only_rounds(!has_affine && !f.pre_activation && !is_gated &&
                    activation == Activation::identity) {}

  __device__ void prefetch_maps() const {
    out.prefetch_map();
    pre_activation.prefetch_map();
  }

  [[nodiscard]] __device__ bool prefetches() const { return bool{affine.c}; }
  __device__ void prefetch(const Place& area) const {
    if (affine.c) matmul::prefetch(affine.c, area);
  }

  template <int kStrips>
  __device__ AffineEntries<kStrips> load_ahead(const WarpAccumulator<kStrips>& acc) const {
    AffineEntries<kStrips> entries{};
    if (has_affine) entries.load(affine, acc);
    return entries;
  }

  template <typename Io>
  __device__ __forceinline__ void operator()(Patch& patch, Io& io) const {
    (*this)(patch, io, load_ahead(patch));
  }

  template <int kStrips, typename Io>
  __device__ __forceinline__ void operator()(WarpAccumulator<kStrips>& acc, Io& io,
                                             const AffineEntries<kStrips>& entries) const {
    // Its own copy keeps the commonest call's code together: each jump costs a cold kernel a miss.
    if (only_rounds && io.write_if_usual(out, acc)) return;
    if (has_affine) apply(affine, entries, acc, io);
    constexpr bool kMayGate = kStrips % 2 == 0;
    if (pre_activation) {
      if (kMayGate && clamp) [[unlikely]]
        for_each_pair(layout, acc, [&](float& gate, float& up) { clamp.round_away(gate, up); });
      io.write(pre_activation, acc);
    }
    if constexpr (kMayGate) {
      if (is_gated) {
        if (clamp) [[unlikely]]
          for_each_pair(layout, acc, [&](float& gate, float& up) { clamp.apply(gate, up); });
        return io.write(out, gated(activation, layout, acc));
      }
    }
    activate(activation, acc);
    io.write(out, acc);
  }
};

struct BackwardEpilogue {
  Destination out;
  Destination activated;
  Matrix pre_activation;
  Activation activation;
  GateClamp clamp;
  bool gated;
  bool interleaved;
  int n;

  BackwardEpilogue(const Product& p, const Fusion& f, Tier tier)
      : out(f.out, p, f.gating ? 2 * p.n : p.n, tier),
        activated(f.activated, p, p.n, tier),
        pre_activation(f.pre_activation),
        activation(f.activation),
        clamp(f.gate_limit),
        gated(f.gating.has_value()),
        interleaved(f.gating == GateLayout::interleaved),
        n(p.n) {}

  __device__ void prefetch(Place area) const {
    if (interleaved) {
      area.column *= 2;
      area.columns *= 2;
    }
    matmul::prefetch(pre_activation, area);
    area.column += n;
    if (gated && !interleaved) matmul::prefetch(pre_activation, area);
  }

  template <typename Io>
  __device__ __forceinline__ void operator()(Patch& patch, Io& io) const {
    // With gating, each strip of the accumulator has two of pre-activations, and so takes a round
    // of its own.
#pragma unroll 1
    for (int round = 0; round < (gated ? 2 : 1); ++round) {
      pin(patch.strips);  // Or both rounds' work is hoisted out of the loop, and spills.
      const Place at = patch.places[0];
      const Place next_at = patch.places[1];
      Patch before{
          .strips = {},
          .places = {gated ? gated_place(at, 0) : at, gated ? gated_place(at, 1) : next_at}};
      io.read(pre_activation, before,
              [&](int strip, const Strip& values) { before.strips[strip] = values; });
      if (gated) {
        differentiate_gated(before.strips, patch.strips[0]);
        patch.places[1].columns = 0;
      } else {
        differentiate(before, patch);
      }
      io.write(out, before);
      if (activated) io.write(activated, patch);
      patch.strips[0] = patch.strips[1];
      patch.places[0] = next_at;
    }
  }

 private:
  // One of the two strips of pre-activations behind a strip of outputs.
  [[nodiscard]] __device__ Place gated_place(const Place& at, int which) const {
    const int first = interleaved ? 2 * at.column : at.column + which * n;
    if (!interleaved) return at.at_column(first, first + at.columns);
    return at.at_column(first + which * Strip::kColumns, first + 2 * at.columns);
  }

  // `before` becomes its gradient, and `after` goes from the activation's gradient to its value.
  __device__ __forceinline__ void differentiate(Patch& before, Patch& after) const {
    with_function<false>(activation, [&](auto function) {
      for_each(before, [&](float& value, int strip, Strip::Index i) {
        const Dual dual = function.gate(value);
        value = dual.pass(after.strips[strip][i]);
        after.strips[strip][i] = dual.value;
      });
    });
  }

  __device__ __forceinline__ void differentiate_gated(Strip (&before)[2], Strip& after) const {
    if (interleaved) {
      pairs::split(before);
      after = pairs::to_pair_order(after);
    }
    with_gated_function(activation, clamp, [&](auto function) {
      Strip::for_each([&](Strip::Index i) {
        const Dual gate = function.gate(before[0][i]);
        const Dual up = function.up(before[1][i]);
        before[0][i] = gate.pass(after[i] * up.value);
        before[1][i] = up.pass(after[i] * gate.value);
        after[i] = gate.value * up.value;
      });
    });
    if (interleaved) {
      pairs::join(before);
      after = pairs::to_usual_order(after);
    }
  }
};

}  // namespace merganser::matmul
