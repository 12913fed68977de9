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
_ROUTED = "_is_routed"


def router_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    weight, settings = self.weight, self.__dict__  # A module is slow to find what it lacks.
    if is_quantised(weight):
        return "its weight is quantised"
    count, groups = weight.shape[0], settings.get("num_group", 1)
    if (count > _MOST_ROUTED or groups > _MOST_GROUPS) and on_gpu(device):
        return "on a GPU, a router takes up to 1024 experts in 32 groups"
    if self.top_k > count // groups * settings.get("topk_group", 1):
        return "it chooses more experts than its best groups have"
    return row_refusal(device, dtype)


def _routed(ids: torch.Tensor) -> torch.Tensor:
    """The mark spares `experts` the launches that look for other ranks' ids."""
    ids = ids.long()
    if not torch.compiler.is_compiling():
        ids.__dict__[_ROUTED] = True
    return ids


def softmax_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    tokens, weight = hidden_states.reshape(-1, self.hidden_dim), self.weight
    if product_refusal(tokens.device, operand_dtype(tokens), *weight.shape):
        logits = torch.nn.functional.linear(tokens, weight)
    else:
        logits = mg.linear(tokens, weight)
    renormalize = self.__dict__.get("norm_topk_prob", True)
    weights, ids = mg.route(logits, self.top_k, renormalize=renormalize)
    return logits, weights, _routed(ids)


def sigmoid_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    tokens, weight = hidden_states.reshape(-1, self.hidden_dim), self.weight
    if tokens.dtype == weight.dtype != torch.float32:  # Any tier beats a float32 product.
        logits = mg.gemm(tokens, weight, transpose_b=True, out_dtype=torch.float32)
    else:  # The model's own product, for a GPU's kernels take no float32.
        logits = torch.nn.functional.linear(tokens.float(), weight.float())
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
    return logits, weights, _routed(ids)


def experts_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if self.__dict__.get("has_post_expert_norm"):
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
    dtype, down = operand_dtype(hidden_states), self.down_proj
    reason = experts_refusal(self, hidden_states.device, dtype)
    if not reason and down.dtype != dtype and operand_dtype(down) != dtype:
        reason = "its weights and its input differ in dtype"
    if reason:
        log_fallback("a layer of experts", reason)
        theirs: torch.Tensor = _as_before(self, hidden_states, top_k_index, top_k_weights)
        return theirs
    if torch.compiler.is_compiling() or _ROUTED not in top_k_index.__dict__:
        top_k_index = top_k_index.masked_fill(top_k_index >= down.shape[0], -1)
    if is_one_call(self):
        matrices = self.gate_up_proj, down
        out = mg.moe(
            hidden_states, *matrices, top_k_index, top_k_weights, activation=activation_of(self)
        )
        return out.to(hidden_states.dtype)

    token_of_row, row_of_slot, sizes = mg.sort_by_expert(top_k_index, down.shape[0])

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
