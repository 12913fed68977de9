#pragma once

#include <cmath>

#include "core/operator.h"
#include "core/option_checks.h"
#include "merganser/rowwise.h"

// The options that cross_entropy and linear_cross_entropy share, as members of the same names.
namespace merganser {

template <>
inline constexpr auto kEnumNames<Reduction> =
    std::to_array<std::string_view>({"none", "sum", "mean"});

template <typename Args>
constexpr auto loss_option_fields() {
  return std::tuple{
      field(Role::option, "ignore_index", &Args::ignore_index),
      field(Role::option, "reduction", &Args::reduction),
      field(Role::option, "label_smoothing", &Args::label_smoothing),
      field(Role::option, "softcap", &Args::softcap),
      field(Role::option, "z_loss", &Args::z_loss),
      field(Role::option, "implementation", &Args::implementation),
  };
}

template <typename Args>
void check_loss_options(const Check& check, const Args& args) {
  check.that(args.label_smoothing >= 0 && args.label_smoothing <= 1, "label_smoothing",
             "expected a number from 0 to 1, got ", args.label_smoothing);
  const auto softcap = static_cast<float>(args.softcap.value_or(0));
  check.that(!args.softcap || (softcap > 0 && std::isfinite(softcap)), "softcap",
             "expected a finite number above 0, got ", softcap);
  check_not_negative(check, "z_loss", args.z_loss);
}

}  // namespace merganser
