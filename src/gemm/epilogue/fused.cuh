#pragma once

#include "gemm/epilogue/steps.cuh"
#include "gemm/epilogue/strip_io.cuh"

// The epilogues that carry out a Fusion.
namespace merganser::matmul {

// It only rounds, so it is short enough to repeat for each patch.
struct PlainEpilogue {
  static constexpr bool kUnrolled = true;
  Destination out;

  PlainEpilogue(const Product& p, const Fusion& f, Tier tier) : out(f.out, p, p.n, tier) {}

  template <typename Io>
  __device__ void operator()(Patch& patch, Io& io) const {
    io.write(out, patch);
  }
};

struct ForwardEpilogue {
  Destination out;
  Destination pre_activation;
  Affine affine;
  Activation activation;
  bool gated;
  bool interleaved;

  ForwardEpilogue(const Product& p, const Fusion& f, Tier tier)
      : out(f.out, p, f.gating ? p.n / 2 : p.n, tier),
        pre_activation(f.pre_activation, p, p.n, tier),
        affine(f.affine),
        activation(f.activation),
        gated(f.gating.has_value()),
        interleaved(f.gating == GateLayout::interleaved) {}

  __device__ void prefetch(const Place& at) const { matmul::prefetch(affine, at); }

  template <typename Io>
  __device__ void operator()(Patch& patch, Io& io) const {
    apply(affine, patch, io);
    if (pre_activation) io.write(pre_activation, patch);
    if (gated) {
      gate(patch);
    } else if (activation != Activation::identity) {
      activate(activation, patch);
    }
    io.write(out, patch);
  }

 private:
  // Leaves the result in the first strip, and the second empty.
  __device__ void gate(Patch& patch) const {
    auto& [strips, places] = patch;
    if (interleaved) pairs::split(strips);
    with_function<true>(activation, [&](auto function) {
      Strip::for_each([&](Strip::Index i) {
        patch.strips[0][i] =
            function.gate(patch.strips[0][i]).value * function.up(patch.strips[1][i]).value;
      });
    });
    if (interleaved) {
      strips[0] = pairs::to_usual_order(strips[0]);
      places[0].column /= 2;
      places[0].columns = (places[0].columns + max(places[1].columns, 0)) / 2;
    }
    places[1].columns = 0;
  }
};

struct BackwardEpilogue {
  Destination out;
  Destination activated;
  Matrix pre_activation;
  Affine affine;
  Activation activation;
  bool gated;
  bool interleaved;
  int n;

  BackwardEpilogue(const Product& p, const Fusion& f, Tier tier)
      : out(f.out, p, f.gating ? 2 * p.n : p.n, tier),
        activated(f.activated, p, p.n, tier),
        pre_activation(f.pre_activation),
        affine(f.affine),
        activation(f.activation),
        gated(f.gating.has_value()),
        interleaved(f.gating == GateLayout::interleaved),
        n(p.n) {}

  __device__ void prefetch(Place area) const {
    matmul::prefetch(affine, area);
    if (interleaved) {
      area.column *= 2;
      area.columns *= 2;
    }
    matmul::prefetch(pre_activation, area);
    area.column += n;
    if (gated && !interleaved) matmul::prefetch(pre_activation, area);
  }

  template <typename Io>
  __device__ void operator()(Patch& patch, Io& io) const {
    apply(affine, patch, io);
    // With gating, each strip of sums has two of pre-activations, and so takes a round of its own.
#pragma unroll 1
    for (int round = 0; round < (gated ? 2 : 1); ++round) {
      const Place at = patch.places[0];
      const Place next_at = patch.places[1];
      Patch before{
          .places = {gated ? gated_place(at, 0) : at, gated ? gated_place(at, 1) : next_at}};
      io.read(pre_activation, before.strips, before.places);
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
  __device__ void differentiate(Patch& before, Patch& after) const {
    with_function<false>(activation, [&](auto function) {
      for_each(before, [&](float& value, int strip, Strip::Index i) {
        const Point point = function.gate(value);
        value = after.strips[strip][i] * point.slope;
        after.strips[strip][i] = point.value;
      });
    });
  }

  __device__ void differentiate_gated(Strip (&before)[2], Strip& after) const {
    if (interleaved) {
      pairs::split(before);
      after = pairs::to_pair_order(after);
    }
    with_function<true>(activation, [&](auto function) {
      Strip::for_each([&](Strip::Index i) {
        const Point gate = function.gate(before[0][i]);
        const Point up = function.up(before[1][i]);
        before[0][i] = after[i] * gate.slope * up.value;
        before[1][i] = after[i] * gate.value * up.slope;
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
