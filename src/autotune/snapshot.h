#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "merganser/context.h"
#include "merganser/tensor.h"

namespace merganser::autotune {

// A copy on the host of all the memory that a tensor spans, its gaps included.
class Snapshot {
 public:
  Snapshot(const Tensor& tensor, const Context& context);

  void restore(const Context& context) const;

  // How it differs from `expected` by more than rounding explains, if it does.
  [[nodiscard]] std::optional<std::string> fault(const Snapshot& expected) const;

 private:
  std::byte* start_;
  DType dtype_;
  std::vector<std::byte> bytes_;
};

// Whether a tensor fills all the memory that it spans.
bool is_dense(const Tensor& tensor);

// Fills a dense tensor with NaN, or with -1.
void poison(const Tensor& tensor, const Context& context);

}  // namespace merganser::autotune
