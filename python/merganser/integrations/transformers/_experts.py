"""Routers, and the entry for transformers' `ExpertsInterface`."""

import torch
from transformers.integrations.moe import _default_apply_gate

import merganser.torch as mg
from merganser.integrations.transformers._modules import Module, activation_of

Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def softmax_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    logits = mg.linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
    weights, ids = mg.route(logits, self.top_k, renormalize=getattr(self, "norm_topk_prob", True))
    return logits, weights, ids.long()


def sigmoid_router(self: Module, hidden_states: torch.Tensor) -> Routing:
    tokens = hidden_states.reshape(-1, self.hidden_dim)
    if tokens.dtype == self.weight.dtype != torch.float32:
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


def has_own_norm(self: Module) -> bool:
    return getattr(self, "has_post_expert_norm", False)


def is_one_call(self: Module) -> bool:
    return (
        self.has_gate
        and self.is_concatenated
        and not (self.has_bias or self.is_transposed)
        and type(self)._apply_gate is _default_apply_gate
        and activation_of(self) is not None
    )


def experts(
    self: Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """An id past the experts, which stands for another rank's, drops its slot."""
    if has_own_norm(self):
        raise NotImplementedError("[moe] there is no norm after each expert")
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
