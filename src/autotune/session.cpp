#include "autotune/session.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "autotune/contest.h"
#include "core/shape_class.h"

namespace merganser::autotune {
namespace {

struct Session {
  std::function<Stopwatch(Device)> make_stopwatch;
  std::map<std::pair<DeviceType, int>, Stopwatch> stopwatches{};
  std::set<std::string_view> captured{};  // operators
  Findings findings{};

  void see(const dispatch::Request& request, const Context& context) {
    const Operator& op = request.op();
    const std::vector<Value> values = request.values();
    if (!tuning::may_tune(op, values)) return;
    const std::string& card = device_info(context.device).name;
    const std::string shape = tuning::shape_class(op, values);
    const auto is_its_own = [&](const tuning::Entry& entry) {
      return entry.op == op.name && entry.shape == shape && entry.card == card;
    };
    if (std::ranges::any_of(findings.entries, is_its_own)) return;
    if (is_captured(context)) {
      captured.insert(op.name);
      return;
    }

    Stopwatch& stopwatch = stopwatches[{context.device.type, context.device.index}];
    if (!stopwatch) stopwatch = make_stopwatch(context.device);
    const Outcome outcome = hold_contest(request, context, stopwatch);
    findings.entries.push_back({card, std::string(op.name), shape, outcome.choice,
                                outcome.microseconds, outcome.untuned_microseconds});
    if (!outcome.dropped.empty()) {
      findings.warnings.push_back(concat("[", op.name, "] dropped as wrong for ", shape, ": ",
                                         join(outcome.dropped, "; ")));
    }
  }

  static bool is_captured(const Context& context) {
    const gpu::DeviceGuard guard(context.device);
    return context.device.type == DeviceType::cuda && gpu::is_capturing(context);
  }
};

// One contest at a time, or each would slow the other.
constinit std::mutex mutex;
constinit std::unique_ptr<Session> open_session;

void see(const dispatch::Request& request, const Context& context) {
  const std::scoped_lock lock(mutex);
  if (open_session) open_session->see(request, context);
}

}  // namespace

void start(std::function<Stopwatch(Device)> make_stopwatch) {
  const std::scoped_lock lock(mutex);
  if (open_session) throw InvalidArgument("autotune is already running in this process");
  if (!make_stopwatch) make_stopwatch = stopwatch_for;
  open_session = std::make_unique<Session>(Session{std::move(make_stopwatch)});
  dispatch::watch(std::make_shared<dispatch::Watcher>(see));
}

Findings finish() {
  const std::scoped_lock lock(mutex);
  if (!open_session) throw InvalidArgument("autotune is not running");
  dispatch::watch(nullptr);
  const std::unique_ptr<Session> session = std::move(open_session);
  if (!session->captured.empty()) {
    session->findings.warnings.push_back(
        concat("calls of ", join(session->captured),
               " were not tuned, for they were being captured in a CUDA graph"));
  }
  return std::move(session->findings);
}

}  // namespace merganser::autotune
