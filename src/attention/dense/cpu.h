#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "attention/dense/problem.h"
#include "core/parallel.h"
#include "core/scalar.h"

// Heads' vectors in float32, padded with zeros so that the CPU tier's loops take whole registers.
namespace merganser::attention::dense::cpu_tier {

inline constexpr int kLanes = 4;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

struct Chunk {
  Lanes low{}, high{};

  static constexpr int kSize = 2 * kLanes;
};

using Row = std::span<const Chunk>;

inline float dot(Row a, Row b) {
  Chunk acc;
  for (std::size_t i = 0; i < a.size(); ++i) {
    acc.low += a[i].low * b[i].low;
    acc.high += a[i].high * b[i].high;
  }
  const Lanes sum = acc.low + acc.high;
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// A weighted sum of rows.
class RowAccumulator {
 public:
  explicit RowAccumulator(int size) : size_(size), chunks_(ceil_div(size, Chunk::kSize)) {}

  void add(float weight, Row row) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      chunks_[i].low += weight * row[i].low;
      chunks_[i].high += weight * row[i].high;
    }
  }

  void store(float factor, const View<4>& to, int batch, int token, int head) const {
    for (int i = 0; i < size_; ++i) {
      const Chunk& chunk = chunks_[i / Chunk::kSize];
      const Lanes& lanes = i % Chunk::kSize < kLanes ? chunk.low : chunk.high;
      cpu::store(factor * lanes[i % kLanes], to, batch, token, head, i);
    }
  }

 private:
  int size_;
  std::vector<Chunk> chunks_;
};

// A copy of a [B, T, H, size] operand, in which each head's tokens are neighbours.
class Heads {
 public:
  Heads(const View<4>& from, int batches, int tokens, int heads, int size)
      : tokens_(tokens),
        heads_(heads),
        width_(ceil_div(size, Chunk::kSize)),
        chunks_(start(batches, 0, 0)) {
    const double cost = static_cast<double>(chunks_.size()) * Chunk::kSize;
    parallel_for(std::int64_t{batches} * heads, cost, [&](std::int64_t plane) {
      const auto batch = static_cast<int>(plane / heads);
      const auto head = static_cast<int>(plane % heads);
      for (int token = 0; token < tokens; ++token) {
        for (int i = 0; i < size; ++i) {
          Chunk& chunk = chunks_[start(batch, token, head) + i / Chunk::kSize];
          Lanes& lanes = i % Chunk::kSize < kLanes ? chunk.low : chunk.high;
          lanes[i % kLanes] = cpu::load(from, batch, token, head, i);
        }
      }
    });
  }

  Row operator()(int batch, int token, int head) const {
    return {chunks_.data() + start(batch, token, head), width_};
  }

 private:
  [[nodiscard]] std::size_t start(std::size_t batch, int token, int head) const {
    return ((batch * heads_ + head) * tokens_ + token) * width_;
  }

  std::size_t tokens_, heads_, width_;
  std::vector<Chunk> chunks_;
};

inline constexpr int kBlockRows = 32;  // rows that a thread takes at a time

// One query and one key of one head.
struct Pair {
  int batch, head, query, key;
};

// Calls visit(sequence, head, row) for each query or key of each of `heads` heads.
template <typename Visit>
void for_each_row(const Inputs& inputs, Rows side, int heads, Visit&& visit) {
  const Masks& masks = inputs.masks;
  const std::int64_t row_blocks = masks.row_blocks(side, kBlockRows);
  const double cost = 1.0 * masks.batches * inputs.heads * masks.queries * masks.keys *
                      (inputs.head_size + inputs.value_size);
  const auto visit_row_block = [&](std::int64_t index) {
    const RowBlock row_block =
        masks.row_block(side, kBlockRows, static_cast<int>(index % row_blocks));
    const Sequence sequence = masks.sequence(row_block.sequence);
    for (int row = row_block.own.begin; row < row_block.own.end; ++row)
      visit(sequence, static_cast<int>(index / row_blocks), row);
  };
  parallel_for(heads * row_blocks, cost, visit_row_block);
}

// Calls visit(pair) for each key that a query sees, or for each query that sees a key.
template <typename Visit>
void for_each_pair(const Masks& masks, Rows side, const Sequence& sequence, int head, int row,
                   Visit&& visit) {
  const int batch = sequence.batch;
  const Band& band = sequence.band;
  const Range in_band = side == Rows::queries ? band.keys_of(row) : band.queries_of(row);
  const auto visit_in_segment = [&](int column) {
    if (masks.query_segments &&
        masks.segment(side, batch, row) != masks.segment(other(side), batch, column))
      return;
    visit(side == Rows::queries ? Pair{batch, head, row, column} : Pair{batch, head, column, row});
  };
  if (!masks.blocks) {
    for (int column = in_band.begin; column < in_band.end; ++column) visit_in_segment(column);
    return;
  }
  const Range list = masks.blocks.list(side, batch, head, row / kMaskBlock);
  for (int index = list.begin; index < list.end; ++index) {
    const BlockMask::Entry entry = masks.blocks.entry(side, index);
    const int first = entry.block * kMaskBlock;
    const Range columns = in_band & Range{first, first + kMaskBlock};
    for (int column = columns.begin; column < columns.end; ++column) {
      if (masks.blocks.sees(side, entry, row, column)) visit_in_segment(column);
    }
  }
}

// The inputs in float32, and the logits that they give, here in natural units.
struct Operands {
  explicit Operands(const Inputs& in)
      : scoring(in.scoring),
        masks(in.masks),
        group(in.group()),
        q(in.q, in.masks.batches, in.masks.queries, in.heads, in.head_size),
        k(in.k, in.masks.batches, in.masks.keys, in.kv_heads, in.head_size),
        v(in.v, in.masks.batches, in.masks.keys, in.kv_heads, in.value_size) {}

  [[nodiscard]] Row query(Pair at) const { return q(at.batch, at.query, at.head); }
  [[nodiscard]] Row key(Pair at) const { return k(at.batch, at.key, at.head / group); }
  [[nodiscard]] Row value(Pair at) const { return v(at.batch, at.key, at.head / group); }

  // A bias is added in float32, as on a GPU and in the frameworks, so a huge one absorbs the score.
  // Otherwise double keeps the differences of large scores.
  [[nodiscard]] double logit(const Band& band, Pair at) const {
    double x = double{scoring.scale} * dot(query(at), key(at));
    if (scoring.bias) {
      const float bias = cpu::load(scoring.bias, at.batch, at.head, at.query, at.key);
      if (bias == -INFINITY) return bias;
      x = static_cast<float>(x + bias);
    }
    return scoring.score.logit(x, {at.head, masks.distance(band, at.query, at.key)});
  }

  [[nodiscard]] float sink(const Band& band, int head) const {
    return scoring.sinks && !band.is_padding() ? cpu::load(scoring.sinks, head) : -INFINITY;
  }

  Scoring scoring;
  Masks masks;
  int group;
  Heads q, k, v;
};

// The softmax of one query, over the keys that are not hidden and the sink.
class RowSoftmax {
 public:
  RowSoftmax(const Operands& operands, const Sequence& sequence, int head, int query) {
    const float sink = operands.sink(sequence.band, head);
    maximum_ = sink;
    for_each_pair(operands.masks, Rows::queries, sequence, head, query, [&](Pair at) {
      const double logit = operands.logit(sequence.band, at);
      if (logit == -INFINITY) return;
      seen_.emplace_back(logit, operands.value(at));
      maximum_ = std::max(maximum_, logit);
    });
    if (sink != -INFINITY) total_ = std::exp(distance(sink, maximum_));
    for (auto& [prob, value] : seen_) {
      prob = std::exp(static_cast<float>(prob - maximum_));
      total_ += prob;
    }
  }

  // sink - maximum, which is 0 also where the sink is infinite.
  static double distance(float sink, double maximum) {
    return sink == maximum ? 0 : sink - maximum;
  }

  // Each key's prob, which `total` divides, and its value.
  [[nodiscard]] const auto& seen() const { return seen_; }
  [[nodiscard]] double maximum() const { return maximum_; }
  [[nodiscard]] double total() const { return total_; }

 private:
  std::vector<std::pair<double, Row>> seen_;
  double maximum_;
  double total_ = 0;
};

}  // namespace merganser::attention::dense::cpu_tier
