#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dispatch.h"

// Measured choices that take the place of the heuristics' own. See docs/tuning.md.
namespace merganser::tuning {

using dispatch::Choice;

inline constexpr std::string_view kAnyShape = "any";

struct Entry {
  std::string card;
  std::string op;
  std::string shape;  // a shape class, or kAnyShape
  Choice choice;
  // For people to read: the time with the choice, and with that of the heuristics.
  std::optional<double> microseconds{};
  std::optional<double> untuned_microseconds{};
};

// The entries of a tuning file. These throw InvalidArgument, naming the source and the fault.
MERGANSER_API std::vector<Entry> read_file(const std::string& path);
MERGANSER_API std::vector<Entry> parse(std::string_view text, std::string_view source);

// One warning about all that this release cannot use on this machine, if there is any.
MERGANSER_API std::optional<std::string> warning_about(std::span<const Entry> entries,
                                                       std::string_view source);

// Puts entries in force for every thread, over the shipped table and MERGANSER_TUNING's, and in
// place of those from the last call. It leaves out what warning_about would name.
MERGANSER_API void apply(std::span<const Entry> entries);

// An option that changes how a call runs and not what it computes. A tuning entry may set no other.
struct Tunable {
  std::string_view option;
  std::vector<std::string> (*values)();  // those worth a try; a variant refuses what it lacks
};

// A static one of these makes an option tunable, in each operator that has one of its name.
struct TunableRegistration {
  explicit TunableRegistration(Tunable tunable) noexcept;
};

std::vector<Tunable> tunables_of(const Operator& op);

// False for a call that makes its own choice, or whose bits may not depend on its shapes.
bool may_tune(const Operator& op, Values values);

// An entry that is in force.
struct Rule {
  Choice choice;
  std::string source;
  // Set until the user has been told that it does not fit a call of its class.
  mutable std::atomic<bool> owes_warning;
};

// The first use of these reads MERGANSER_TUNING, and each throws while its file is unfit.
bool has_rules(std::string_view op);
std::shared_ptr<const Rule> find_rule(const dispatch::Request& request, const DeviceInfo& device);
// Whether an entry for any shape names the variant.
bool is_enabled(const Operator& op, std::string_view variant, const DeviceInfo& device);

}  // namespace merganser::tuning
