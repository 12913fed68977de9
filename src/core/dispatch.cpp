#include "core/dispatch.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "core/log.h"
#include "core/profiler.h"
#include "core/replaceable.h"
#include "core/shape_class.h"
#include "core/tuning.h"

namespace merganser::dispatch {
namespace {

constinit Replaceable<Watcher> current_watcher;

struct SettledSwitches {
  std::mutex mutex;
  std::set<Switch*> all;
};

SettledSwitches& settled() {
  static SettledSwitches switches;
  return switches;
}

// How a call is to run.
struct Decision {
  std::shared_ptr<const tuning::Rule> rule;  // the entry for it, if there is one
  Refusal misfit{};                          // why that entry cannot be followed
  std::unique_ptr<CheckedCall> call{};
  std::size_t variant = 0;

  [[nodiscard]] bool is_tuned() const { return rule && !rule->choice.empty() && !misfit; }
};

// Sets the decision's call and variant to those of its rule, or says why it cannot.
Refusal follow_rule(Decision& decision, const Request& request, const DeviceInfo& device) {
  const Choice& choice = decision.rule->choice;
  try {
    decision.call = request.checked(choice);
    const auto named = choice.find(kImplementation);
    if (named == choice.end()) {
      decision.variant = decision.call->select(device);
      return {};
    }
    // An entry for any shape is often refused, which should not cost an exception.
    decision.variant = find_variant(request.op(), named->second);
    const Refusal refusal = decision.call->refusal(decision.variant, device);
    return refusal ? concat(named->second, " ", *refusal) : refusal;
  } catch (const InvalidArgument& error) {  // If the fault is the call's own, it is thrown again.
    return error.what();
  } catch (const Unsupported& error) {
    return error.what();
  }
}

// `memory` is where the operands should be, unless they are only shapes.
Decision decide(const Request& request, const DeviceInfo& device, std::optional<Device> memory) {
  Decision decision{.rule = tuning::find_rule(request, device)};
  if (decision.is_tuned()) decision.misfit = follow_rule(decision, request, device);
  if (!decision.is_tuned()) decision.call = request.checked({});
  if (memory) decision.call->check_memory(*memory);
  if (!decision.is_tuned()) decision.variant = decision.call->select(device);
  return decision;
}

std::string call_text(const Request& request) {
  return concat(request.op().name, "(", tuning::exact_shapes(request.op(), request.values()), ")");
}

std::string misfit_text(const Decision& decision) {
  return concat("the entry '", to_string(decision.rule->choice), "' from ", decision.rule->source,
                " does not fit: ", decision.misfit.value_or(""));
}

// Each variant that the heuristics would have preferred, and why it is not the one.
std::vector<std::string> passed_over(const Operator& op, const Decision& decision,
                                     const DeviceInfo& device) {
  std::vector<std::string> reasons;
  for (std::size_t i = 0; i < decision.variant; ++i) {
    const std::string_view otherwise =
        is_opt_in(op.variants[i].tier) ? "is opt-in" : "was not the one named";
    reasons.push_back(concat(op.variants[i].name, " ",
                             decision.call->refusal(i, device).value_or(std::string(otherwise))));
  }
  return reasons;
}

std::string log_line(const Request& request, const Decision& decision, const DeviceInfo& device) {
  const Operator& op = request.op();
  std::string line = concat(call_text(request), " on ", device.device, " runs ",
                            op.variants[decision.variant].name);
  if (decision.is_tuned())
    line +=
        concat("; tuned to '", to_string(decision.rule->choice), "' by ", decision.rule->source);
  if (decision.misfit) line += concat("; ", misfit_text(decision));
  if (decision.variant > 0)
    line += concat("; passed over: ", join(passed_over(op, decision, device), "; "));
  return line;
}

}  // namespace

bool Switch::settle(std::string_view op) {
  const std::scoped_lock lock(settled().mutex);
  const bool diverted = tuning::has_rules(op) || log::is_on() || profiler::is_attached() ||
                        current_watcher.get() != nullptr;
  settled().all.insert(this);
  state_.store(diverted ? State::diverted : State::straight, std::memory_order_relaxed);
  return diverted;
}

void Switch::unsettle_all() {
  const std::scoped_lock lock(settled().mutex);
  for (Switch* each : settled().all)
    each->state_.store(State::unsettled, std::memory_order_relaxed);
}

void run(const Request& request, const Context& context) {
  const DeviceInfo& device = device_info(context.device);
  const Decision decision = decide(request, device, context.device);
  if (decision.misfit && decision.rule->owes_warning.exchange(false))
    log::warn(concat(call_text(request), " runs untuned, for ", misfit_text(decision)));
  if (const auto watcher = current_watcher.get()) (*watcher)(request, context);
  if (log::is_on()) log::write(log_line(request, decision, device));
  const profiler::Range range(request.op().name);
  decision.call->launch(decision.variant, context);
}

std::string_view select(const Request& request, const DeviceInfo& device) {
  return request.op().variants[decide(request, device, {}).variant].name;
}

void watch(std::shared_ptr<const Watcher> watcher) {
  current_watcher.set(std::move(watcher));
  Switch::unsettle_all();
}

std::size_t find_variant(const Operator& op, std::string_view name) {
  return std::ranges::find(op.variants, name, &Operator::VariantInfo::name) - op.variants.begin();
}

std::string to_string(const Choice& choice) {
  std::vector<std::string> terms;
  for (const auto& [option, value] : choice) terms.push_back(concat(option, "=", value));
  return join(terms, " ");
}

}  // namespace merganser::dispatch
