#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "attention/paged/append.h"
#include "attention/paged/merge.h"
#include "attention/paged/problem.h"
#include "core/parallel.h"
#include "core/scalar.h"

namespace merganser::attention::paged {
namespace {

// A mean of vectors that are weighted by the exponentials of their logits.
class WeightedMean {
 public:
  explicit WeightedMean(int size) : sum_(size) {}

  void add(double logit, std::span<const float> values) {
    if (logit == -INFINITY) return;
    const double peak = std::max(peak_, logit);
    const double old_factor = std::exp(peak_ - peak);
    const double factor = std::exp(logit - peak);
    peak_ = peak;
    weight_ = weight_ * old_factor + factor;
    for (std::size_t i = 0; i < sum_.size(); ++i)
      sum_[i] = sum_[i] * old_factor + values[i] * factor;
  }

  void store(float scale, const Attended& to, std::int64_t batch, std::int64_t token,
             std::int64_t head) const {
    const double factor = weight_ == 0 ? 0 : scale / weight_;
    for (std::size_t i = 0; i < sum_.size(); ++i)
      cpu::store(static_cast<float>(sum_[i] * factor), to.out, batch, token, head, i);
    if (to.lse)
      cpu::store(static_cast<float>(peak_ + std::log(weight_)), to.lse, batch, token, head);
  }

 private:
  double peak_ = -INFINITY;
  double weight_ = 0;
  std::vector<double> sum_;
};

template <typename... Index>
void load_row(std::span<float> row, const View<4>& view, Index... index) {
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = cpu::load(view, index..., i);
}

bool boundaries_in_order(const Batch& batch) {
  for (int entry = 0; entry < batch.entries(); ++entry) {
    if (!batch.in_order(entry)) return false;
  }
  return true;
}

// One token's heads that share a key head.
void attend(const Problem& problem, const Request& request, int query, int key_head) {
  const int token = request.first_token + query;
  const int first_head = key_head * problem.group;
  std::vector<std::vector<float>> queries(problem.group, std::vector<float>(problem.key_size));
  std::vector<WeightedMean> means(problem.group, WeightedMean(problem.value_size));
  std::vector<float> key(problem.key_size);
  std::vector<float> value(problem.value_size);
  for (int i = 0; i < problem.group; ++i) {
    load_row(queries[i], problem.q, request.batch, token, first_head + i);
    if (problem.has_sinks(request)) means[i].add(cpu::load(problem.sinks, first_head + i), value);
    if (!request.valid) means[i].add(NAN, value);
  }

  const Range visible = problem.visible(request, query, query);
  for (int j = visible.begin; j < visible.end; ++j) {
    const int page = problem.page_of(request.index, j);
    if (page == kNoPage) continue;
    if (page == kBadPage) {
      std::ranges::fill(key, NAN);
    } else {
      load_row(key, problem.k_cache, page, j % problem.page_size, key_head);
      load_row(value, problem.v_cache, page, j % problem.page_size, key_head);
    }
    for (int i = 0; i < problem.group; ++i) {
      float logit =
          problem.scale * std::transform_reduce(key.begin(), key.end(), queries[i].begin(), 0.0F);
      if (problem.softcap > 0) logit = problem.softcap * std::tanh(logit / problem.softcap);
      means[i].add(logit, value);
    }
  }
  for (int i = 0; i < problem.group; ++i)
    means[i].store(problem.v_scale, {problem.out, problem.lse}, request.batch, token,
                   first_head + i);
}

void append(const Transfer& transfer, int batch, int token, int head, Slot slot, bool valid) {
  const float scale = valid ? transfer.scale : NAN;
  for (int i = 0; i < transfer.size; ++i) {
    const float x = cpu::load(transfer.tokens, batch, token, head, i) / scale;
    if (transfer.cache.dtype == DType::float8_e4m3fn) {
      *transfer.cache.at<std::uint8_t>(slot.page, slot.offset, head, i) = saturated_e4m3(x);
    } else {
      cpu::store(x, transfer.cache, slot.page, slot.offset, head, i);
    }
  }
}

}  // namespace

void attend_cpu(const Problem& problem, const Context& /*context*/) {
  struct Query {
    Request request;
    int index;
  };
  // Boundaries out of order give every token to one request that is not valid.
  const bool in_order = boundaries_in_order(problem);
  std::vector<Query> queries;
  double cost = 0;
  for (int entry = 0; entry < (in_order ? problem.entries() : 1); ++entry) {
    const Request request =
        in_order ? problem.request(entry) : Request{0, 0, 0, problem.tokens, 0, false};
    for (int i = 0; i < request.queries; ++i) queries.push_back({request, i});
    cost += 1.0 * request.queries * request.keys * problem.heads * problem.key_size;
  }
  parallel_for(std::ssize(queries) * problem.key_heads, cost, [&](std::int64_t item) {
    const Query query = queries[item / problem.key_heads];
    attend(problem, query.request, query.index, static_cast<int>(item % problem.key_heads));
  });
}

void append_cpu(const AppendProblem& problem, const Context& /*context*/) {
  if (problem.empty()) return;
  const bool in_order = boundaries_in_order(problem);
  // Threads take heads, so that of several tokens with one slot the last is left.
  const double cost = 1.0 * problem.all_tokens() * problem.heads * problem.keys.size;
  parallel_for(problem.heads, cost, [&](std::int64_t head) {
    for (int i = 0; i < problem.all_tokens(); ++i) {
      const int batch = i / problem.tokens;
      const int token = i % problem.tokens;
      const Slot slot = problem.run_of(i).slot(i);
      if (slot.page < 0) continue;
      append(problem.keys, batch, token, static_cast<int>(head), slot, in_order);
      append(problem.values, batch, token, static_cast<int>(head), slot, in_order);
    }
  });
}

void merge_cpu(const MergeProblem& problem, const Context& /*context*/) {
  const double cost = static_cast<double>(problem.rows()) * problem.size;
  parallel_for(problem.rows(), cost, [&](std::int64_t row) {
    const std::int64_t batch = row / problem.heads / problem.tokens;
    const std::int64_t token = row / problem.heads % problem.tokens;
    const std::int64_t head = row % problem.heads;
    WeightedMean mean(problem.size);
    std::vector<float> values(problem.size);
    for (const Attended& part : {problem.a, problem.b}) {
      load_row(values, part.out, batch, token, head);
      mean.add(cpu::load(part.lse, batch, token, head), values);
    }
    mean.store(1, problem.merged, batch, token, head);
  });
}

}  // namespace merganser::attention::paged
