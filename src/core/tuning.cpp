#include "core/tuning.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/log.h"
#include "core/replaceable.h"
#include "core/shape_class.h"

namespace merganser::tuning {
namespace {

constexpr std::string_view kShippedSource = "the shipped table";
constexpr std::string_view kShipped =
#include "shipped_tuning.inc"
    ;

using RulesByShape = std::unordered_map<std::string, std::shared_ptr<const Rule>>;
using RulesByCard = std::map<std::string, RulesByShape, std::less<>>;
using Table = std::map<std::string_view, RulesByCard>;  // by operator

// Filled while the library loads, and constant afterwards.
std::vector<Tunable>& tunables() {
  static std::vector<Tunable> all;
  return all;
}

bool is_tunable(std::string_view option) {
  return std::ranges::count(tunables(), option, &Tunable::option) != 0;
}

const Operator* operator_of(const Entry& entry) {
  const auto found = std::ranges::find(operators(), entry.op, &Operator::name);
  return found != operators().end() ? &*found : nullptr;
}

std::optional<std::string> shape_of(const Entry& entry, const Operator& op) {
  return entry.shape == kAnyShape ? entry.shape : in_order(op, entry.shape);
}

// What an entry names that this release lacks.
std::optional<std::string> unknown_part(const Entry& entry) {
  const Operator* op = operator_of(entry);
  if (op == nullptr) return concat("no operator '", entry.op, "'");
  for (const auto& [option, value] : entry.choice) {
    if (option == dispatch::kImplementation) {
      if (dispatch::find_variant(*op, value) == op->variants.size())
        return concat("no variant '", value, "' of ", entry.op);
    } else if (std::ranges::count(tunables_of(*op), option, &Tunable::option) == 0) {
      return concat("no tunable option '", option, "' of ", entry.op);
    }
  }
  if (!shape_of(entry, *op)) return concat("no shape class '", entry.shape, "' of ", entry.op);
  return {};
}

void add(Table& table, std::span<const Entry> entries, std::string_view source) {
  for (const Entry& entry : entries) {
    if (unknown_part(entry)) continue;
    const Operator& op = *operator_of(entry);
    // An entry for any shape means any that its variant takes, and nobody asked for a shipped one.
    const bool warns = entry.shape != kAnyShape && source != kShippedSource;
    table[op.name][entry.card][shape_of(entry, op).value_or("")] =
        std::make_shared<const Rule>(entry.choice, std::string(source), warns);
  }
}

Table table_at_start() {
  const char* setting = std::getenv("MERGANSER_TUNING");  // NOLINT(concurrency-mt-unsafe)
  const std::string path = setting != nullptr ? setting : "";
  Table table;
  if (path == "off") return table;
  add(table, parse(kShipped, kShippedSource), kShippedSource);
  if (path.empty()) return table;
  try {
    const std::vector<Entry> entries = read_file(path);
    if (const auto warning = warning_about(entries, path)) log::warn(*warning);
    add(table, entries, path);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(concat("MERGANSER_TUNING: ", error.what()));
  }
  return table;
}

struct InForce {
  const Table at_start = table_at_start();
  Replaceable<Table> now;

  InForce() { now.set(std::make_shared<Table>(at_start)); }
};

InForce& in_force() {
  static InForce tables;
  return tables;
}

const RulesByShape* rules_for(const Table& table, const Operator& op, const DeviceInfo& device) {
  const auto by_card = table.find(op.name);
  if (by_card == table.end()) return nullptr;
  const auto by_shape = by_card->second.find(device.name);
  return by_shape != by_card->second.end() ? &by_shape->second : nullptr;
}

std::shared_ptr<const Rule> rule_at(const RulesByShape& rules, const std::string& shape) {
  const auto found = rules.find(shape);
  return found != rules.end() ? found->second : nullptr;
}

}  // namespace

std::optional<std::string> warning_about(std::span<const Entry> entries, std::string_view source) {
  constexpr std::size_t kMostReasons = 5;
  std::set<std::string> cards{device_info(Device::cpu()).name};
  for (int index = 0; index < gpu::device_count(); ++index)
    cards.insert(gpu::device_info(index).name);

  std::set<std::string> distinct;
  std::size_t skipped = 0;
  for (const Entry& entry : entries) {
    if (!cards.contains(entry.card)) {
      distinct.insert(concat("this machine has no card '", entry.card, "'"));
    } else if (const auto unknown = unknown_part(entry)) {
      distinct.insert(concat("this release has ", *unknown));
    } else {
      continue;
    }
    ++skipped;
  }
  if (skipped == 0) return {};
  std::vector<std::string> reasons(distinct.begin(), distinct.end());
  if (reasons.size() > kMostReasons) {
    reasons.resize(kMostReasons);
    reasons.push_back(concat("and ", distinct.size() - kMostReasons, " more"));
  }
  return concat(source, ": skipping ", skipped, " of ", entries.size(),
                " tuning entries: ", join(reasons, "; "));
}

void apply(std::span<const Entry> entries) {
  auto table = std::make_shared<Table>(in_force().at_start);
  add(*table, entries, "a Tuning in force");
  in_force().now.set(std::move(table));
  dispatch::Switch::unsettle_all();
}

TunableRegistration::TunableRegistration(Tunable tunable) noexcept {
  tunables().push_back(tunable);
}

std::vector<Tunable> tunables_of(const Operator& op) {
  std::vector<Tunable> found = tunables();
  std::erase_if(found, [&](const Tunable& tunable) {
    return std::ranges::count(op.fields, tunable.option, &Operator::FieldInfo::name) == 0;
  });
  return found;
}

bool may_tune(const Operator& op, Values values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::string_view name = op.fields[i].name;
    if (op.fields[i].role != Role::option || std::holds_alternative<std::monostate>(values[i]))
      continue;
    if (name == dispatch::kImplementation || name == "batch_invariant" || is_tunable(name))
      return false;
  }
  return true;
}

bool has_rules(std::string_view op) { return in_force().now.get()->contains(op); }

std::shared_ptr<const Rule> find_rule(const dispatch::Request& request, const DeviceInfo& device) {
  const std::shared_ptr<const Table> table = in_force().now.get();
  const RulesByShape* rules = rules_for(*table, request.op(), device);
  if (rules == nullptr) return nullptr;
  const std::vector<Value> values = request.values();
  if (!may_tune(request.op(), values)) return nullptr;
  auto rule = rule_at(*rules, shape_class(request.op(), values));
  if (rule == nullptr) return rule_at(*rules, std::string(kAnyShape));
  return rule;
}

bool is_enabled(const Operator& op, std::string_view variant, const DeviceInfo& device) {
  const std::shared_ptr<const Table> table = in_force().now.get();
  const RulesByShape* rules = rules_for(*table, op, device);
  const auto rule = rules != nullptr ? rule_at(*rules, std::string(kAnyShape)) : nullptr;
  if (rule == nullptr) return false;
  const auto named = rule->choice.find(dispatch::kImplementation);
  return named != rule->choice.end() && named->second == variant;
}

}  // namespace merganser::tuning
