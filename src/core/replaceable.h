#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace merganser {

// A constant that another thread may replace. Whoever has read it keeps what they read.
template <typename T>
class Replaceable {
 public:
  [[nodiscard]] std::shared_ptr<const T> get() const {
    const std::scoped_lock lock(mutex_);
    return value_;
  }

  void set(std::shared_ptr<const T> value) {
    const std::scoped_lock lock(mutex_);
    value_ = std::move(value);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const T> value_;
};

}  // namespace merganser
