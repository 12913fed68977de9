"""Routers, and the entry for transformers' `ExpertsInterface`."""

from inspect import unwrap
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

import merganser.torch as mg
from merganser.integrations.transformers._modules import Module, activation_of, is_quantised
from merganser.integrations.transformers._support import (
    log_fallback,
    on_gpu,
    operand_dtype,
    product_refusal,
    row_refusal,
)

Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_MOST_ROUTED, _MOST_GROUPS, _MOST_EXPERTS = 1024, 32, 4096


def router_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if is_quantised(self.weight):
        return "its weight is quantised"
    count, groups = self.weight.shape[0], getattr(self, "num_group", 1)
    if on_gpu(device) and (count > _MOST_ROUTED or groups > _MOST_GROUPS):
        return "on a GPU, a router takes up to 1024 experts in 32 groups"
    if self.top_k > count // groups * getattr(self, "topk_group", 1):
        return "it chooses more experts than its best groups have"
    return row_refusal(device, dtype)


def softmax_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    tokens = hidden_states.reshape(-1, self.hidden_dim)
    if product_refusal(tokens.device, operand_dtype(tokens), *self.weight.shape):
        logits = torch.nn.functional.linear(tokens, self.weight)
    else:
        logits = mg.linear(tokens, self.weight)
    weights, ids = mg.route(logits, self.top_k, renormalize=getattr(self, "norm_topk_prob", True))
    return logits, weights, ids.long()


def sigmoid_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    tokens = hidden_states.reshape(-1, self.hidden_dim)
    if tokens.dtype == self.weight.dtype != torch.float32:  # Any tier beats a float32 product.
        logits = mg.gemm(tokens, self.weight, transpose_b=True, out_dtype=torch.float32)
    else:  # The model's own product, for a GPU's kernels take no float32.
        logits = torch.nn.functional.linear(tokens.float(), self.weight.float())
    weights, ids = mg.route(
        logits,
        self.top_k,
        scoring="sigmoid",
        bias=self.e_score_correction_bias,
        groups=self.num_group,
        top_groups=self.topk_group,
        renormalize=self.norm_topk_prob,
        scale=self.routed_scaling_factor,
    )
    return logits, weights, ids.long()


def experts_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if getattr(self, "has_post_expert_norm", False):
        return "each expert ends in a norm"
    first, down = self.gate_up_proj if self.has_gate else self.up_proj, self.down_proj
    if is_quantised(first) or is_quantised(down):
        return "its weights are quantised"
    if down.shape[0] > _MOST_EXPERTS:
        return "it has over 4096 experts"
    return product_refusal(device, dtype, *down.shape[1:])


def _as_before(self: Module, tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
    name = getattr(self, "_implementation_before_patch", "grouped_mm")
    decodes = ids.numel() <= self.num_experts and not torch.is_grad_enabled()
    if name == "grouped_mm" and tokens.is_cuda and decodes:
        name = "batched_mm"  # As `generate` would have chosen.
    function = unwrap(type(self).forward) if name == "eager" else ALL_EXPERTS_FUNCTIONS[name]
    return function(self, tokens, ids, weights)


def is_one_call(self: Module) -> bool:
    return (
        self.has_gate
        and self.is_concatenated
        and not (self.has_bias or self.is_transposed)
        and type(self)._apply_gate is _default_apply_gate
        and "_apply_gate" not in self.__dict__
        and activation_of(self) is not None
    )


def experts(
    self: Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """An id past the experts, which stands for another rank's, drops its slot."""
    dtype = operand_dtype(hidden_states)
    reason = experts_refusal(self, hidden_states.device, dtype)
    if not reason and operand_dtype(self.down_proj) != dtype:
        reason = "its weights and its input differ in dtype"
    if reason:
        log_fallback("a layer of experts", reason)
        theirs: torch.Tensor = _as_before(self, hidden_states, top_k_index, top_k_weights)
        return theirs
    top_k_index = top_k_index.where(top_k_index < self.down_proj.shape[0], -1)
    if is_one_call(self):
        matrices = self.gate_up_proj, self.down_proj
        out = mg.moe(
            hidden_states, *matrices, top_k_index, top_k_weights, activation=activation_of(self)
        )
        return out.to(hidden_states.dtype)

    token_of_row, row_of_slot, sizes = mg.sort_by_expert(top_k_index, len(self.down_proj))

    def product(name: str, x: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
        return mg.grouped_gemm(
            x,
            getattr(self, name),
            sizes,
            bias=getattr(self, f"{name}_bias") if self.has_bias else None,
            row_indices=rows,
            transpose_weight=not self.is_transposed,
        )

    if self.has_gate:
        hidden = self._apply_gate(product("gate_up_proj", hidden_states, token_of_row))
    else:
        hidden = self.act_fn(product("up_proj", hidden_states, token_of_row))
    rows = product("down_proj", hidden, None)
    out = mg.combine_rows(rows, row_of_slot, top_k_weights, token_of_row=token_of_row)
    return out.to(hidden_states.dtype)
