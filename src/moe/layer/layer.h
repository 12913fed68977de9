#pragma once

#include "gemm/quantized/checker.h"
#include "moe/layer/plan.h"
#include "moe/routing/checker.h"

// What the layer's forward and backward passes share.
namespace merganser::moe_layer {

using grouped::Groups;
using grouped::Rows;
using quantized::Weight;
using routing::SlotChecker;

// The members of MoeCommon that hold one of its two weights.
struct WeightMembers {
  std::string_view name;
  Tensor MoeCommon::* values;
  std::optional<WeightFormat> MoeCommon::* format;
  std::optional<Tensor> MoeCommon::*scales, MoeCommon::*zeros, MoeCommon::*tensor_scale;
  std::optional<std::int64_t> MoeCommon::* padding;

  [[nodiscard]] Weight checked(const Check& check, const MoeCommon& args) const;
};

inline constexpr WeightMembers kGateUp{"gate_up",
                                       &MoeCommon::gate_up,
                                       &MoeCommon::gate_up_format,
                                       &MoeCommon::gate_up_scales,
                                       &MoeCommon::gate_up_zeros,
                                       &MoeCommon::gate_up_tensor_scale,
                                       &MoeCommon::gate_up_padding};
inline constexpr WeightMembers kDown{"down",
                                     &MoeCommon::down,
                                     &MoeCommon::down_format,
                                     &MoeCommon::down_scales,
                                     &MoeCommon::down_zeros,
                                     &MoeCommon::down_tensor_scale,
                                     &MoeCommon::down_padding};

inline constexpr std::tuple kCommonFields{
    field(Role::input, "x", &MoeCommon::x),
    field(Role::input, "gate_up", &MoeCommon::gate_up),
    field(Role::input, "down", &MoeCommon::down),
    field(Role::input, "expert_ids", &MoeCommon::expert_ids),
    field(Role::input, "weights", &MoeCommon::weights),
    field(Role::input, "gate_up_bias", &MoeCommon::gate_up_bias),
    field(Role::input, "down_bias", &MoeCommon::down_bias),
    field(Role::input, "shared_weights", &MoeCommon::shared_weights),
    field(Role::option, "activation", &MoeCommon::activation),
    field(Role::option, "gate_layout", &MoeCommon::gate_layout),
    field(Role::option, "gate_limit", &MoeCommon::gate_limit),
    field(Role::option, "implementation", &MoeCommon::implementation),
    field(Role::option, "batch_invariant", &MoeCommon::batch_invariant),
};

inline constexpr std::tuple kQuantizationFields{
    field(Role::input, "gate_up_scales", kGateUp.scales),
    field(Role::input, "gate_up_zeros", kGateUp.zeros),
    field(Role::input, "gate_up_tensor_scale", kGateUp.tensor_scale),
    field(Role::option, "gate_up_format", kGateUp.format),
    field(Role::option, "gate_up_padding", kGateUp.padding),
    field(Role::input, "down_scales", kDown.scales),
    field(Role::input, "down_zeros", kDown.zeros),
    field(Role::input, "down_tensor_scale", kDown.tensor_scale),
    field(Role::option, "down_format", kDown.format),
    field(Role::option, "down_padding", kDown.padding),
};

// The checked inputs, with the slots sorted by expert.
struct Layer {
  SlotChecker routed;
  SlotChecker slots;             // with those of shared experts
  matmul::ProductChecker first;  // of x and gate_up
  int columns;                   // D
  std::int64_t width;            // I
  Weight gate_up;
  Weight down;
  float gate_limit;
  View<1> weights;
  View<1> row_of_slot;
  Groups groups;
  Rows x;  // its indices are token_of_row

  // Of a tensor with a row for each token, that of each sorted slot.
  [[nodiscard]] Rows by_slot(const Tensor& tokens) const {
    return {.matrix = tokens, .indices = x.indices, .in_range = true};
  }

  // Adds up the rows of each token's slots.
  [[nodiscard]] routing::CombineProblem combine(const Tensor& rows, const View<1>& factors,
                                                std::string_view name, const Tensor& out) const {
    return {.tokens = slots.tokens(),
            .k = slots.k(),
            .rows = groups.rows,
            .columns = columns,
            .y = slots.named_rows("expert_ids", rows, groups.rows),
            .row_of_slot = row_of_slot,
            .weights = factors,
            .out = slots.matrix(name, out, slots.tokens())};
  }
};

// The backward pass sorts again, so that a caller has no maps to keep.
Layer check_and_sort(const Check& check, const MoeCommon& args, bool scaled, Plan& plan);

// An output of the forward pass, and an input of the backward one.
void add_pre_activation(const MoeCommon& args, Outputs& out);

void check_ids(const Check& check, const MoeCommon& args, const Context& context);

// A product with no activation, from scratch or inputs to scratch.
quantized::Multiplication plain(const Layer& layer, const Rows& rows, const Weight& weight,
                                const Tensor& out, const std::optional<Tensor>& bias = {});

// [..., D] as a matrix.
Tensor token_matrix(const SlotChecker& slots, std::string_view name, const Tensor& tensor);

// [..., slots] as a matrix.
matmul::Matrix by_token(const Check& check, std::string_view name,
                        const std::optional<Tensor>& tensor);

// A tensor in the workspace with an entry for each slot, those of shared experts too.
Tensor for_all_slots(const Tensor& expert_ids, std::int64_t shared, DType dtype, Plan& plan);

}  // namespace merganser::moe_layer
