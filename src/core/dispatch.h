#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/registry.h"

// The detour that a call takes when something steers or watches it: a tuning entry for its
// operator, the log, a profiler or the autotuner. It is written once, for calls whose types are
// erased. Any other call pays one load, in Switch::diverts.
namespace merganser::dispatch {

// Values for `implementation` and for tunable options. An empty one leaves all to the heuristics.
using Choice = std::map<std::string, std::string, std::less<>>;

inline constexpr std::string_view kImplementation = "implementation";

// A call whose arguments have passed their checks. Variants go by their place in the table.
class CheckedCall {
 public:
  virtual ~CheckedCall() = default;

  virtual void check_memory(Device device) const = 0;
  // Throws Unsupported if no variant, or not the one named, can run it.
  [[nodiscard]] virtual std::size_t select(const DeviceInfo& device) const = 0;
  [[nodiscard]] virtual Refusal refusal(std::size_t variant, const DeviceInfo& device) const = 0;
  [[nodiscard]] virtual std::size_t workspace_size() const = 0;
  virtual void launch(std::size_t variant, const Context& context) const = 0;
};

// A call as its caller made it.
class Request {
 public:
  virtual ~Request() = default;

  [[nodiscard]] virtual const Operator& op() const = 0;
  // One for each field: nothing for an operand that is absent or an option that has its default.
  [[nodiscard]] virtual std::vector<Value> values() const = 0;
  // The result refers to `choice`.
  [[nodiscard]] virtual std::unique_ptr<CheckedCall> checked(const Choice& choice) const = 0;
};

// Each operator has one, which knows whether its calls take the detour.
class Switch {
 public:
  bool diverts(std::string_view op) {
    const State state = state_.load(std::memory_order_relaxed);
    return state != State::straight && (state == State::diverted || settle(op));
  }

  // To be called when what steers or watches calls has changed.
  static void unsettle_all();

 private:
  enum class State : std::uint8_t { unsettled, straight, diverted };

  bool settle(std::string_view op);

  std::atomic<State> state_ = State::unsettled;
};

void run(const Request& request, const Context& context);
// The variant that `run` would take.
std::string_view select(const Request& request, const DeviceInfo& device);

// It sees each call of every thread before that runs. Null ends it.
using Watcher = std::function<void(const Request&, const Context&)>;
void watch(std::shared_ptr<const Watcher> watcher);

// The place of the variant of this name, or the count of variants if there is none.
std::size_t find_variant(const Operator& op, std::string_view name);

// As in "implementation=sm90 tiling=128x256".
std::string to_string(const Choice& choice);

}  // namespace merganser::dispatch
