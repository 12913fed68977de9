#include "autotune/contest.h"

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <utility>

#include "autotune/snapshot.h"
#include "core/tuning.h"

namespace merganser::autotune {
namespace {

using dispatch::Choice;

constexpr std::size_t kFinalists = 12;
constexpr double kLeastGain = 1.02;  // below which a difference may be noise

// A heat has as many rounds as fit in its time, within these limits.
struct Heat {
  double microseconds;
  int least_rounds;
  int most_rounds;
};
constexpr Heat kFirstHeat{.microseconds = 0, .least_rounds = 1, .most_rounds = 1};
constexpr Heat kSecondHeat{.microseconds = 100e3, .least_rounds = 3, .most_rounds = 11};
constexpr Heat kDuel{.microseconds = 100e3, .least_rounds = 7, .most_rounds = 31};

struct Contender {
  Choice choice;
  std::unique_ptr<dispatch::CheckedCall> call{};  // which refers to `choice`
  std::size_t variant = 0;
  double microseconds = 0;

  void launch(const Context& context) const { call->launch(variant, context); }
};

// The heuristics' own comes first. Tunable options are for different kernels of a call, so each is
// tried alone.
class Contenders {
 public:
  Contenders(const dispatch::Request& request, const Context& context)
      : request_(request), device_(device_info(context.device)), all_(1) {
    const Operator& op = request.op();
    untuned().call = request.checked(untuned().choice);
    untuned().variant = untuned().call->select(device_);
    for (std::size_t variant = 0; variant < op.variants.size(); ++variant) {
      const auto& [name, tier, summary] = op.variants[variant];
      if (untuned().call->refusal(variant, device_)) continue;
      if (is_opt_in(tier) && !tuning::is_enabled(op, name, device_)) continue;
      if (variant != untuned().variant) add(variant, {});
      for (const tuning::Tunable& tunable : tuning::tunables_of(op)) {
        for (const std::string& value : tunable.values())
          add(variant, {{std::string(tunable.option), value}});
      }
    }
  }

  std::list<Contender>& all() { return all_; }
  Contender& untuned() { return all_.front(); }

  // For each variant that has several options to gain from, the best value of each together.
  std::vector<Contender*> add_combinations(std::span<Contender* const> ranked) {
    std::map<std::size_t, Choice> best;
    for (const Contender* each : ranked) {
      if (each == &untuned()) break;
      best[each->variant].insert(each->choice.begin(), each->choice.end());
    }
    std::vector<Contender*> added;
    for (const auto& [variant, choice] : best) {
      if (choice.size() <= 2) continue;  // One of those is the implementation.
      if (Contender* contender = add(variant, choice)) added.push_back(contender);
    }
    return added;
  }

 private:
  Contender* add(std::size_t variant, Choice choice) {
    choice.emplace(dispatch::kImplementation, request_.op().variants[variant].name);
    Contender& contender =
        all_.emplace_back(Contender{.choice = std::move(choice), .variant = variant});
    contender.call = request_.checked(contender.choice);
    // A caller sizes the workspace without knowing of the choice.
    if (!contender.call->refusal(variant, device_) &&
        contender.call->workspace_size() <= untuned().call->workspace_size())
      return &contender;
    all_.pop_back();
    return nullptr;
  }

  const dispatch::Request& request_;
  const DeviceInfo& device_;
  std::list<Contender> all_;
};

// The operands that a call writes, and what those held that it also reads.
class Written {
 public:
  Written(const dispatch::Request& request, const Context& context) : context_(context) {
    const std::vector<Value> values = request.values();
    const auto& fields = request.op().fields;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto* tensor = std::get_if<Tensor>(&values[i]);
      if (tensor == nullptr || fields[i].role == Role::input) continue;
      operands_.emplace_back(fields[i].name, *tensor);
      const auto operands_there = std::ranges::count_if(values, [&](const Value& other) {
        return std::holds_alternative<Tensor>(other) &&
               std::get<Tensor>(other).data == tensor->data;
      });
      if (fields[i].role == Role::output && is_dense(*tensor) && operands_there == 1) {
        fresh_.push_back(*tensor);
      } else {
        kept_.emplace_back(*tensor, context);
      }
    }
  }

  void restore() const {
    for (const Snapshot& each : kept_) each.restore(context_);
  }

  [[nodiscard]] std::vector<Snapshot> results_of(const Contender& contender) const {
    restore();
    for (const Tensor& each : fresh_) poison(each, context_);
    contender.launch(context_);
    std::vector<Snapshot> results;
    results.reserve(operands_.size());
    for (const auto& [name, tensor] : operands_) results.emplace_back(tensor, context_);
    return results;
  }

  [[nodiscard]] std::optional<std::string> fault(const Contender& contender,
                                                 const std::vector<Snapshot>& expected) const {
    const std::vector<Snapshot> results = results_of(contender);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (const auto fault = results[i].fault(expected[i]))
        return concat(operands_[i].first, " ", *fault);
    }
    return {};
  }

 private:
  const Context& context_;
  std::vector<std::pair<std::string_view, Tensor>> operands_;
  std::vector<Tensor> fresh_;
  std::vector<Snapshot> kept_;
};

class Contest {
 public:
  Contest(const Context& context, const Stopwatch& stopwatch, const Written& written)
      : context_(context), stopwatch_(stopwatch), written_(written) {}

  Outcome hold(Contenders& contenders) const {
    Contender& untuned = contenders.untuned();
    std::vector<Contender*> field;
    for (Contender& each : contenders.all()) {
      each.launch(context_);  // The first launch of a kernel loads it.
      field.push_back(&each);
    }
    race(field, kFirstHeat);
    const std::vector<Contender*> combinations = contenders.add_combinations(field);
    field.resize(std::min(field.size(), kFinalists));
    field.insert(field.end(), combinations.begin(), combinations.end());
    if (std::ranges::count(field, &untuned) == 0) field.push_back(&untuned);
    race(field, kSecondHeat);

    Outcome outcome;
    std::vector<Snapshot> expected;
    for (Contender* challenger : field) {
      if (!beats(*challenger, untuned)) break;
      if (expected.empty()) expected = written_.results_of(untuned);
      if (const auto fault = written_.fault(*challenger, expected)) {
        outcome.dropped.push_back(
            concat("'", dispatch::to_string(challenger->choice), "', whose ", *fault));
        continue;
      }
      // The best of many was probably lucky, so it must win again.
      std::array duel{&untuned, challenger};
      race(duel, kDuel);
      if (beats(*challenger, untuned)) {
        outcome.choice = challenger->choice;
        outcome.microseconds = challenger->microseconds;
      }
      break;
    }
    outcome.untuned_microseconds = untuned.microseconds;
    if (outcome.choice.empty()) outcome.microseconds = untuned.microseconds;
    return outcome;
  }

 private:
  static bool beats(const Contender& challenger, const Contender& untuned) {
    return challenger.microseconds * kLeastGain < untuned.microseconds;
  }

  // Gives each its median time, and sorts them by it. They take turns, so that all meet the same
  // clocks and temperature.
  void race(std::span<Contender*> field, const Heat& heat) const {
    double one_round = 1;
    for (const Contender* each : field) one_round += each->microseconds;
    const int rounds = std::clamp(static_cast<int>(heat.microseconds / one_round),
                                  heat.least_rounds, heat.most_rounds);
    std::vector<Launch> launches;
    for (int round = 0; round < rounds; ++round) {
      for (const Contender* each : field)
        launches.emplace_back([this, each] { each->launch(context_); });
    }
    const std::vector<double> times = stopwatch_(launches, context_);
    for (std::size_t i = 0; i < field.size(); ++i) {
      std::vector<double> own(rounds);
      for (int round = 0; round < rounds; ++round) own[round] = times[round * field.size() + i];
      std::ranges::nth_element(own, own.begin() + rounds / 2);
      field[i]->microseconds = own[rounds / 2];
    }
    std::ranges::sort(field, {}, &Contender::microseconds);
  }

  const Context& context_;
  const Stopwatch& stopwatch_;
  const Written& written_;
};

}  // namespace

Outcome hold_contest(const dispatch::Request& request, const Context& context,
                     const Stopwatch& stopwatch) {
  Contenders contenders(request, context);
  if (contenders.all().size() == 1) return {};
  const gpu::DeviceGuard guard(context.device);
  const Written written(request, context);
  try {
    Outcome outcome = Contest(context, stopwatch, written).hold(contenders);
    written.restore();
    return outcome;
  } catch (...) {
    written.restore();
    throw;
  }
}

}  // namespace merganser::autotune
