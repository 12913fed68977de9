#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/size.h"

namespace merganser {

// Where an operator states its outputs, in the order that the front ends return them. The one
// statement serves two ends: on a call's own sizes it checks the tensors that the caller brought,
// and on symbols it tells the front ends what to allocate or trace. So it reads sizes only through
// `of`, and no option that is a float. Its arguments have not been checked.
class Outputs {
 public:
  // The options of a front end that are no field, such as "out_dtype". Only those that are set.
  using Requests = std::map<std::string, std::string, std::less<>>;

  struct Type {
    Type(DType dtype, bool any_float = false) : dtype(dtype), any_float(any_float) {}

    DType dtype;
    bool any_float;  // whether a caller may bring another floating one
  };

  struct Output {
    std::string_view name;
    Sizes sizes;
    Type type;
    std::string_view axes;
    std::optional<Size> when;  // if it is optional, whether a front end asks for it

    // With no memory.
    [[nodiscard]] Tensor tensor() const;
  };

  Outputs() { stated_.reserve(kUsualCount); }
  // In the arguments, each size and each integer option is then the number of a symbol.
  explicit Outputs(const Requests& requests) : requests_(&requests) {}

  [[nodiscard]] Sizes of(const Tensor& input) const;
  // Zero for one that is negative.
  [[nodiscard]] Size of(std::int64_t option) const { return size(option).at_least(0); }

  [[nodiscard]] bool asks(std::string_view option) const { return request(option).has_value(); }
  // Whether the gradient of any of these is wanted.
  [[nodiscard]] bool wants(std::initializer_list<std::string_view> inputs) const;
  // A front end makes it in `usual`, unless that option names another.
  [[nodiscard]] Type any_float(DType usual, std::string_view option = {}) const;

  // `axes` spells the shape for the reader of an error.
  void add(std::string_view name, Sizes sizes, Type type, std::string_view axes = {}) {
    stated_.push_back({name, std::move(sizes), type, axes, {}});
  }
  // One that a C++ caller may give or leave out.
  void add_if(Size when, std::string_view name, Sizes sizes, Type type) {
    stated_.push_back({name, std::move(sizes), type, {}, std::move(when)});
  }
  // One that is there exactly when the input is, with its shape and dtype.
  void like(std::string_view name, const std::optional<Tensor>& input) {
    if (input) add(name, of(*input), input->dtype);
  }

  [[nodiscard]] const std::vector<Output>& stated() const { return stated_; }
  [[nodiscard]] const Output* find(std::string_view name) const;
  // `given` is null for an operand that is absent.
  void check(const Check& check, std::string_view name, const Tensor* given) const;

 private:
  static constexpr int kUsualCount = 4;

  [[nodiscard]] Size size(std::int64_t given) const {
    return requests_ != nullptr ? Size::symbol(given) : given;
  }
  [[nodiscard]] std::optional<std::string_view> request(std::string_view option) const;

  const Requests* requests_ = nullptr;
  std::vector<Output> stated_;
};

}  // namespace merganser
