#include "attention/common/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "attention/paged/problem.h"
#include "core/parallel.h"
#include "core/scalar.h"

namespace merganser::attention::paged {
namespace {

// Rounded to `dtype`, which is what a GPU multiplies in.
void load_scaled_row(std::span<float> latent, const View<4>& cache, int page, int slot,
                     DType dtype) {
  std::array<std::uint8_t, ScaledRow::kBytes> bytes{};
  for (int i = 0; i < ScaledRow::kBytes; ++i) bytes[i] = *cache.at<std::uint8_t>(page, slot, 0, i);
  const auto read = [&]<typename Stored>(Stored value, int byte) {
    std::memcpy(&value, &bytes[byte], sizeof(value));
    return value;
  };
  for (int i = 0; i < std::ssize(latent); ++i) {
    const float x = i < ScaledRow::kQuantized
                        ? cpu::from_e4m3(bytes[i]) * read(float{}, ScaledRow::scale_byte(i))
                        : cpu::from_bfloat16(read(std::uint16_t{}, ScaledRow::wide_byte(i)));
    latent[i] = cpu::rounded(x, dtype);
  }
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

  const float scale = problem.scale * problem.k_scale.value();
  const Range visible = problem.visible(request, query, query);
  for (int j = visible.begin; j < visible.end; ++j) {
    const int page = problem.page_of(request.index, j);
    if (page == kNoPage) continue;
    if (page == kBadPage) {
      std::ranges::fill(key, NAN);
    } else if (problem.k_cache.dtype == DType::uint8) {
      load_scaled_row(key, problem.k_cache, page, j % problem.page_size, problem.q.dtype);
      std::copy_n(key.begin(), value.size(), value.begin());
    } else {
      load_row(key, problem.k_cache, page, j % problem.page_size, key_head);
      load_row(value, problem.v_cache, page, j % problem.page_size, key_head);
    }
    for (int i = 0; i < problem.group; ++i) {
      const float x =
          scale * std::transform_reduce(key.begin(), key.end(), queries[i].begin(), 0.0F);
      means[i].add(problem.score.logit(x, {first_head + i, j - request.position(query)}), value);
    }
  }
  for (int i = 0; i < problem.group; ++i)
    means[i].store(problem.v_scale.value(), problem.out, problem.lse, request.batch, token,
                   first_head + i);
}

}  // namespace

void run_on_cpu(const Problem& problem, const Context& /*context*/) {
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

}  // namespace merganser::attention::paged
