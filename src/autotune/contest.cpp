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

// Each setting of the tunable options, among them the one that sets none.
std::vector<Choice> settings_of(const Operator& op) {
  std::vector<Choice> settings(1);
  for (const tuning::Tunable& tunable : tuning::tunables_of(op)) {
    const std::vector<Choice> without = settings;
    for (const std::string& value : tunable.values()) {
      for (const Choice& setting : without)
        settings.emplace_back(setting).emplace(tunable.option, value);
    }
  }
  return settings;
}

// The heuristics' own comes first.
std::list<Contender> find_contenders(const dispatch::Request& request, const Context& context) {
  const Operator& op = request.op();
  const DeviceInfo& device = device_info(context.device);
  std::list<Contender> all(1);
  Contender& untuned = all.front();
  untuned.call = request.checked(untuned.choice);
  untuned.variant = untuned.call->select(device);

  const std::vector<Choice> settings = settings_of(op);
  for (std::size_t variant = 0; variant < op.variants.size(); ++variant) {
    const auto& [name, tier, summary] = op.variants[variant];
    if (untuned.call->refusal(variant, device)) continue;
    if (is_opt_in(tier) && !tuning::is_enabled(op, name, device)) continue;
    for (const Choice& setting : settings) {
      if (variant == untuned.variant && setting.empty()) continue;
      Contender& contender = all.emplace_back(Contender{.choice = setting, .variant = variant});
      contender.choice.emplace(dispatch::kImplementation, name);
      contender.call = request.checked(contender.choice);
      // A caller sizes the workspace without knowing of the choice.
      if (contender.call->refusal(variant, device) ||
          contender.call->workspace_size() > untuned.call->workspace_size())
        all.pop_back();
    }
  }
  return all;
}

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

  Outcome hold(std::list<Contender>& contenders) const {
    Contender& untuned = contenders.front();
    std::vector<Contender*> field;
    for (Contender& each : contenders) {
      each.launch(context_);  // The first launch of a kernel loads it.
      field.push_back(&each);
    }
    race(field, kFirstHeat);
    field.resize(std::min(field.size(), kFinalists));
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
  std::list<Contender> contenders = find_contenders(request, context);
  if (contenders.size() == 1) return {};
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
