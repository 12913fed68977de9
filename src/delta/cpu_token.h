#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "delta/tokens.h"

// The recurrence as written, for the CPU tier.
namespace merganser::delta {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Multiplies by exp(log_decay). Near 1, float32 would round that factor the same way at every
// token, and the error would add up.
class Decay {
 public:
  explicit Decay(float log_decay)
      : keep_(log_decay > -0.5F ? 1 : 0),
        change_(keep_ == 1 ? std::expm1(log_decay) : std::exp(log_decay)) {}

  float operator()(float x) const { return keep_ * x + change_ * x; }

 private:
  float keep_;
  float change_;
};

// One token of one value head, after its norms and activations.
struct CpuToken {
  std::vector<float> q, k, v, log_decay;
  float beta = 0;

  explicit CpuToken(const Tokens& p)
      : q(p.key_size), k(p.key_size), v(p.value_size), log_decay(p.key_size) {}

  void load(const Tokens& p, int batch, int token, int head);

  // Advances a state of [K, V], and gives S^T q. It leaves v - S^T k, as the update saw it, in v.
  void advance(std::span<float> state, std::span<float> out);
};

// Between a state of [K, V] and one of `states`, as check_states gives them.
void load_state(std::span<float> state, const View<4>& states, std::int64_t index, int head,
                const Tokens& p);
void store_state(std::span<const float> state, const View<4>& states, std::int64_t index, int head,
                 const Tokens& p);

}  // namespace merganser::delta
