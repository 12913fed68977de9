#pragma once

#include "delta/kda/backward/beta.cuh"
#include "delta/kda/backward/spans/memory.cuh"
#include "device/global_rows.cuh"
#include "device/math.cuh"

// A warp's share of a span's gradients: 16 tokens by its warpgroup's 64 channels. With D the decay
// between two tokens, and r and w as in docs/kda-kernel.md:
//
//   dP = diag(r) lower(dO U^T) D                  dA = strictly lower(Y U^T) D
//   dq = diag(r exp G) dO S^T + dP k              a  = diag(exp G) Y S^T + dA k
//   b  = diag(exp(G_last - G)) U dS'^T + dP^T q - dA^T diag(w) k
//   dk = b - diag(w) a
namespace merganser::delta::spans {

inline constexpr int kBoxTiles = kBoxChannels / kTile;
inline constexpr std::uint32_t kDigits = (1 << 23) - 1;  // of a float32

// A number for each of a lane's two tokens.
struct Rows {
  float x[2];

  __device__ static Rows from(auto&& of_half) { return {{of_half(0), of_half(1)}}; }
  __device__ float operator[](int half) const { return x[half]; }
  __device__ Rows operator*(Rows other) const { return {{x[0] * other[0], x[1] * other[1]}}; }
  __device__ Rows operator/(Rows other) const {
    return from([&](int half) { return x[half] * fast_reciprocal(other[half]); });
  }
  __device__ Rows operator-(Rows other) const { return {{x[0] - other[0], x[1] - other[1]}}; }
  __device__ Rows operator-() const { return {{-x[0], -x[1]}}; }
};

__device__ inline Tile operator*(const Tile& tile, Rows factor) {
  return Tile::from([&](int half, int slot) { return tile(half, slot) * factor[half]; });
}

template <int kTiles>
struct Strip {
  Tile tiles[kTiles];

  // Starts this = a b, or += with `accumulate`.
  __device__ void multiply(auto a, auto b, bool accumulate) {
    wgmma::multiply<bf16, kTiles * kTile>([&](int i) -> Tile& { return tiles[i]; }, a, b,
                                          accumulate);
  }
  __device__ void pin() {
#pragma unroll
    for (Tile& tile : tiles) device::pin(tile);
  }

  __device__ Tile operator()(int i) const { return tiles[i]; }
  __device__ void operator*=(Rows factor) {
#pragma unroll
    for (Tile& tile : tiles) tile = tile * factor;
  }
  __device__ void add(auto&& tile_of) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i] = tiles[i] + tile_of(i);
  }
};

template <typename T>
struct PackedStrip {
  PackedTile<T> tiles[kBoxTiles];

  __device__ Tile operator()(int i) const { return unpack(tiles[i]); }
};

// Of each row, over a box's channels.
__device__ Rows dot(const auto& a, const auto& b) {
  Rows sums{};
#pragma unroll
  for (int i = 0; i < kBoxTiles; ++i) {
    const Tile products = a(i) * b(i);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums.x[j / 4] += products(j / 4, j % 4);
  }
  return {{quad_sum(sums[0]), quad_sum(sums[1])}};
}

// What a warp carries from one head to the next that shares its key head. Float32 would spill.
struct Carried {
  PackedStrip<bf16> grad_q{}, grad_k{};
  Rows along_key{};
};

// The steps come in this order, and the summing warps meet before each of the last three.
template <typename T>
class Share {
 public:
  __device__ Share(const KdaBackwardProblem& p, Shared& shared, const Task& task, int warp)
      : p_(p), shared_(shared), task_(task), row_tile_(warp % 4), box_(warp / 4) {}

  __device__ void take_values() {
    state_product_ = rearrange(shared_.slices[kBoxTiles * box_ + row_tile_], task_.tokens.length);
    clean(shared_.grad_out);
  }

  __device__ void take_keys() {
    clean(shared_.q);
    clean(shared_.k);
    const auto q = load<bf16>(shared_.q), k = load<bf16>(shared_.k);
    post(kQuerySquares, dot(q, q));
    post(kKeySquares, dot(k, k));
  }

  // All that needs the values, whose memory is free afterwards.
  __device__ void sum_over_values() {
    Strip<2> grad_p, grad_a;
    const auto grad_out = [&](int i) {
      return wgmma::Panel<false>(&shared_.grad_out[i / kBoxTiles])[i % kBoxTiles];
    };
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      ValueSlice& slice = shared_.slices[i];
      grad_p.multiply(grad_out(i), slice.u.operand(2 * box_), i > 0);
      grad_a.multiply(slice.y.operand(), slice.u.operand(2 * box_), i > 0);
    }
    wgmma::commit();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      ValueSlice& slice = shared_.slices[i];
      of_queries_.multiply(grad_out(i), slice.state.operand(kBoxTiles * box_), i > 0);
      of_reading_.multiply(slice.y.operand(), slice.state.operand(kBoxTiles * box_), i > 0);
      of_writing_.multiply(slice.u.operand(), slice.state_gradient.operand(kBoxTiles * box_),
                           i > 0);
    }
    wgmma::commit();

    weigh_tokens();
    wgmma::wait<1>();
    grad_p.pin();
    grad_a.pin();
#pragma unroll
    for (int i = 0; i < 2; ++i) store_triangles(2 * box_ + i, grad_p(i), grad_a(i));
    store_value_gradient();
    wait_for_sums();

    const Rows halvings = own_halvings();
    const float all_halvings = shared_.halvings_so_far[kSpan - 1];
    state_product_ *= fast_exp2(-all_halvings);
    const Rows from_start = Rows::from([&](int h) { return fast_exp2(-halvings[h]); });
    of_queries_ *= output_weight() * from_start;
    of_reading_ *= from_start * key_weight_digits();
    of_writing_ *= Rows::from([&](int h) { return fast_exp2(halvings[h] - all_halvings); });
    k_ = load<bf16>(shared_.k);
    until_end_ = dot(k_, of_writing_);
  }

  __device__ void sum_over_tokens(const Carried& carried, Lap lap) {
    const wgmma::Panel<true> q(&shared_.q[box_]), k(&shared_.k[box_]);
    pin_sums();
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kSpanTiles; ++i) {
      of_queries_.multiply(wgmma::Panel<false>(&shared_.grad_p)[i], k[i], true);
      of_reading_.multiply(wgmma::Panel<false>(&shared_.grad_a)[i], k[i], true);
      of_writing_.multiply(wgmma::Panel<true>(&shared_.grad_p)[i], q[i], true);
      of_writing_.multiply(wgmma::Panel<true>(&shared_.weighted_grad_a)[i], k[i], true);
    }
    wgmma::commit();
    q_ = load<bf16>(shared_.q);
    shared_.sums_read.wait(lap.previous());
    if (lane_index() == 0) shared_.state_products[kBoxTiles * box_ + row_tile_] = state_product_;
    wait_for_sums();

    // A pair of tokens adds to the gradient of the later G what it takes from that of the earlier.
    // Both use the same rounded dP and dA, so that this cancels outside the pair.
    const Rows reading = dot(k_, of_reading_);
    post(kKeyWeightGradient, -reading / key_weight_digits());
    post(kUntilEnd, until_end_);
    post(kSinceStart,
         dot(q_, of_queries_) - reading * key_weight_power() - (dot(k_, of_writing_) - until_end_));
    const Rows diagonal = Rows::from([&](int h) { return shared_.diagonal[token(h)]; });
    grad_q().add([&](int i) { return k_(i) * diagonal + carried.grad_q(i); });
    grad_k().add([&](int i) {
      return q_(i) * diagonal + carried.grad_k(i) - of_reading_(i) * key_weight_power();
    });
    if (task_.has_last_head) post(kAlongQuery, dot(q_, grad_q()));
  }

  __device__ void finish(Carried& carried) {
    const Rows of_value_weight = total(kValueWeightGradient);
    const Rows of_key_weight = total(kKeyWeightGradient);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      carried.along_key.x[h] +=
          of_value_weight[h] * value_weight()[h] + 2 * of_key_weight[h] * key_weight()[h];
      if (box_ == 1 && lane_index() % 4 == 0 && token(h) < task_.tokens.length) {
        const float expanded =
            key_norm_[h] * (of_value_weight[h] + of_key_weight[h] * key_norm_[h]);
        store_float(beta_gradient(p_, raw_beta_[h], shared_.solved_products[token(h)], expanded),
                    p_.grad_beta, task_.tokens.batch, task_.tokens.begin + token(h), task_.head);
      }
    }
    __syncwarp();
    if (!task_.has_last_head) {
#pragma unroll
      for (int i = 0; i < kBoxTiles; ++i) {
        carried.grad_q.tiles[i] = pack<bf16>(grad_q()(i));
        carried.grad_k.tiles[i] = pack<bf16>(grad_k()(i));
      }
      return;
    }
    if (p_.l2norm) {
      const Rows along_query = total(kAlongQuery);
      grad_q().add([&](int i) { return q_(i) * (-along_query * query_norm_ * query_norm_); });
      grad_k().add([&](int i) { return k_(i) * (-carried.along_key * key_norm_ * key_norm_); });
    }
    store(grad_q(), p_.grad_q, task_.key_head);
    store(grad_k(), p_.grad_k, task_.key_head);
    carried = {};
  }

 private:
  // What dq and b end as.
  __device__ Strip<kBoxTiles>& grad_q() { return of_queries_; }
  __device__ Strip<kBoxTiles>& grad_k() { return of_writing_; }

  [[nodiscard]] __device__ int token(int half) const { return row_tile_ * kTile + tile_row(half); }

  [[nodiscard]] __device__ std::uint32_t address(Box& box, int column_tile) const {
    return box.lane_address(row_tile_ * kTile, column_tile * kTile);
  }

  template <typename U>
  [[nodiscard]] __device__ PackedStrip<U> load(Box* boxes) const {
    PackedStrip<U> strip;
#pragma unroll
    for (int i = 0; i < kBoxTiles; ++i) strip.tiles[i] = load_tile<U>(address(boxes[box_], i));
    return strip;
  }

  // The products take bfloat16, and rows past the span's end may hold anything.
  __device__ void clean(Box* boxes) const {
    if (std::is_same_v<T, bf16> && task_.tokens.length == kSpan) return;
    const PackedStrip<T> strip = load<T>(boxes);
#pragma unroll
    for (int i = 0; i < kBoxTiles; ++i) {
      const Tile tile = strip(i);
      store_tile(pack<bf16>(Tile::from([&](int half, int slot) {
                   return token(half) < task_.tokens.length ? tile(half, slot) : 0.0F;
                 })),
                 address(boxes[box_], i));
    }
    __syncwarp();
  }

  __device__ void store(const Strip<kBoxTiles>& strip, const View<4>& view, int head) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      store_row(
          strip.tiles, h,
          view.at<T>(task_.tokens.batch, task_.tokens.begin + token(h), head) + box_ * kBoxChannels,
          token(h) < task_.tokens.length ? kBoxChannels : 0);
    }
  }

  __device__ void post(Sum sum, Rows half_sums) const {
    if (const int h = lane_index() % 4; h < 2)
      shared_.sums[sum][box_][token(h)] = h == 0 ? half_sums[0] : half_sums[1];
  }
  [[nodiscard]] __device__ Rows total(Sum sum) const {
    return Rows::from([&](int h) { return shared_.total(sum, token(h)); });
  }

  __device__ void pin_sums() {
    of_queries_.pin();
    of_reading_.pin();
    of_writing_.pin();
  }
  __device__ void wait_for_sums() {
    wgmma::wait<0>();
    pin_sums();
  }

  [[nodiscard]] __device__ Rows own_halvings() const {
    return Rows::from([&](int h) { return shared_.halvings_so_far[slot_order(token(h))]; });
  }

  __device__ void weigh_tokens() {
    const auto inverse_norm = [&](Sum squares) {
      return Rows::from([&](int h) {
        return p_.l2norm ? fast_rsqrt(shared_.total(squares, token(h)) + kL2NormEpsilon) : 1.0F;
      });
    };
    query_norm_ = inverse_norm(kQuerySquares);
    key_norm_ = inverse_norm(kKeySquares);
    raw_beta_ = Rows::from([&](int h) { return shared_.raw_beta[token(h)]; });
    beta_ = Rows::from([&](int h) {
      return p_.beta_sigmoid ? sigmoid_base2(raw_beta_[h] * kLog2E) : raw_beta_[h];
    });
  }
  [[nodiscard]] __device__ Rows output_weight() const {
    return query_norm_ * Rows{{p_.scale, p_.scale}};
  }
  [[nodiscard]] __device__ Rows value_weight() const { return beta_ * key_norm_; }
  [[nodiscard]] __device__ Rows key_weight() const { return value_weight() * key_norm_; }

  // The key weight is their product. dA is needed with it and, for the weight's own gradient,
  // without, and it may be zero. So both copies take the digits, and round alike.
  [[nodiscard]] __device__ Rows key_weight_digits() const {
    return Rows::from([&](int h) {
      return __uint_as_float((__float_as_uint(key_weight()[h]) & kDigits) | __float_as_uint(1));
    });
  }
  [[nodiscard]] __device__ Rows key_weight_power() const {
    return Rows::from(
        [&](int h) { return __uint_as_float(__float_as_uint(key_weight()[h]) & ~kDigits); });
  }

  // The diagonal of dP has no decay and would only cancel, so it stays apart, in float32.
  __device__ void store_triangles(int column_tile, const Tile& grad_p, const Tile& grad_a) const {
    const Rows halvings = own_halvings();
    const Columns columns = Columns::load(&shared_.halvings_so_far[column_tile * kTile]);
    const auto decayed = [&](const Tile& tile) {
      return Tile::from([&](int half, int slot) {
        const float decay = fast_exp2(columns.x[slot] - halvings[half]);
        return column_tile * kTile + tile_column(slot) < token(half) ? tile(half, slot) * decay
                                                                     : 0.0F;
      });
    };
    const Tile nearly_weighted = decayed(grad_a) * key_weight_digits();
    store_tile(pack<bf16>(decayed(grad_p) * output_weight()), address(shared_.grad_p, column_tile));
    store_tile(pack<bf16>(nearly_weighted), address(shared_.grad_a, column_tile));
    store_tile(pack<bf16>(nearly_weighted * -key_weight_power()),
               address(shared_.weighted_grad_a, column_tile));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float own = diagonal(grad_p, h) * output_weight()[h];
      const float solved_product = diagonal(grad_a, h);
      if (column_tile == row_tile_ && lane_index() % 4 == 0) {
        shared_.diagonal[token(h)] = own;
        shared_.solved_products[token(h)] = solved_product;
      }
    }
  }

  __device__ void store_value_gradient() const {
    Strip<kBoxTiles> y;
#pragma unroll
    for (int i = 0; i < kBoxTiles; ++i) {
      const auto matrix = shared_.slices[kBoxTiles * box_ + i].y.matrix(row_tile_);
      y.tiles[i] = unpack(load_tile_transposed<bf16>(matrix.lane_address(0, 0)));
    }
    // Past the span's end, v and so this sum may be NaN. Nothing adds it up over tokens.
    post(kValueWeightGradient, dot(y, load<T>(shared_.v)));
    y *= value_weight();
    store(y, p_.grad_v, task_.head);
  }

  const KdaBackwardProblem& p_;
  Shared& shared_;
  const Task& task_;
  int row_tile_;
  int box_;

  Strip<kBoxTiles> of_queries_, of_reading_, of_writing_;  // dq, a (times the digits of w) and b
  PackedStrip<bf16> q_, k_;
  Rows query_norm_, key_norm_;  // their inverses
  Rows raw_beta_, beta_;
  Rows until_end_;
  float state_product_;
};

}  // namespace merganser::delta::spans
