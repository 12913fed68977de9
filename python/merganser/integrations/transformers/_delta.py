"""The layers of Kimi delta attention and of gated delta nets.

Transformers' own hooks are whole libraries, chosen at import, and are given gates that it has
already worked out and keys that it has repeated. So the layer's `forward` is replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import merganser.torch as mg
from merganser.integrations.transformers._modules import Module

_LARGEST_STEP_HEAD = 128  # Of the operators for a whole step.
_OPTIONS = {"gate": "softplus", "l2norm": True, "beta_sigmoid": True}


class Projected(NamedTuple):
    """A layer's operands, with the names that the operators give them."""

    qkv: Sequence[torch.Tensor]
    """Each [B, T, channels], before the convolution."""
    key_size: int
    g: torch.Tensor
    beta: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm_gate: torch.Tensor
    norm: Module
    out_projection: Module


def kimi(self: Module, x: torch.Tensor) -> Projected:
    heads, forget = (self.num_heads, self.head_dim), self.forget_gate
    return Projected(
        (self.q_proj(x), self.k_proj(x), self.v_proj(x)),
        self.head_dim,
        forget.f_b_proj(forget.f_a_proj(x)).unflatten(-1, heads),
        self.b_proj(x),
        forget.A_log.flatten(),
        forget.dt_bias.view(heads),
        self.g_b_proj(self.g_a_proj(x)).unflatten(-1, heads),
        self.o_norm,
        self.o_proj,
    )


def _qwen(
    self: Module, qkv: Sequence[torch.Tensor], z: torch.Tensor, b: torch.Tensor, a: torch.Tensor
) -> Projected:
    return Projected(
        qkv, self.head_k_dim, a, b, self.A_log, self.dt_bias, z, self.norm, self.out_proj
    )


def qwen3_next(self: Module, x: torch.Tensor) -> Projected:
    *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
    return _qwen(self, [part.flatten(2) for part in qkv], z, b, a)


def qwen3_5(self: Module, x: torch.Tensor) -> Projected:
    qkv = self.in_proj_qkv(x).split((self.key_dim, self.key_dim, self.value_dim), -1)
    z = self.in_proj_z(x).unflatten(-1, (-1, self.head_v_dim))
    return _qwen(self, qkv, z, self.in_proj_b(x), self.in_proj_a(x))


def _step(self: Module, p: Projected, states: Any) -> torch.Tensor:
    step: Any = mg.kda_decode_step if p.g.ndim == 4 else mg.gated_delta_rule_decode_step
    out: torch.Tensor = step(
        torch.cat(list(p.qkv), -1),
        p.g,
        p.beta,
        p.norm_gate,
        states.conv_states[0][..., 1:].mT,  # Transformers keeps one token more than it reads.
        states.recurrent_states[0],
        conv_weight=self.conv1d.weight[:, 0],
        conv_bias=self.conv1d.bias,
        norm_weight=p.norm.weight,
        gate_activation=p.norm.activation,
        eps=p.norm.variance_epsilon,
        a_log=p.a_log,
        dt_bias=p.dt_bias,
        **_OPTIONS,
    )
    if hasattr(states, "increase_count"):
        states.increase_count(0)
    return out


def _remember(self: Module, p: Projected, cache: Any, finals: list[torch.Tensor]) -> None:
    states, width = cache.layers[self.layer_idx], self.conv_kernel_size
    last = torch.cat([x if states.record_past else x[:, -width:] for x in p.qkv], -1)
    cache.update_conv_state(last.mT, self.layer_idx, conv_kernel_size=width)
    if hasattr(states, "cumulative_length_linear"):  # It has counted only those that it was given.
        states.cumulative_length_linear.add_(p.g.shape[1] - last.shape[1])
    cache.update_recurrent_state(finals if len(finals) > 1 else finals[0], self.layer_idx)


def _whole(
    self: Module, p: Projected, states: Any, boundaries: torch.Tensor | None, drafts: int
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The last `drafts` tokens may be taken back, so the state before each is returned too."""

    def rows(x: torch.Tensor) -> torch.Tensor:
        return x if boundaries is None else x.flatten(0, 1)[None]

    widths = [part.shape[2] for part in p.qkv]
    weights = self.conv1d.weight[:, 0].split(widths)
    biases = [None] * 3 if self.conv1d.bias is None else self.conv1d.bias.split(widths)
    histories, state = [None] * 3, None
    if states is not None:
        # Copies, for the cache is written before a backward pass reads them.
        known, kept = states.conv_states[0].mT, self.conv_kernel_size - 1
        history = torch.nn.functional.pad(known, (0, 0, kept, 0))[:, -kept:]
        histories, state = history.split(widths, -1), states.recurrent_states[0].clone()

    q, k, v = (
        mg.causal_conv1d(
            rows(x), weight, bias, activation="silu", initial_state=before, cu_seqlens=boundaries
        )[0].unflatten(-1, (-1, size))
        for x, weight, bias, before, size in zip(
            p.qkv,
            weights,
            biases,
            histories,
            (p.key_size, p.key_size, p.norm_gate.shape[3]),
            strict=True,
        )
    )
    rule: Any = mg.kda if p.g.ndim == 4 else mg.gated_delta_rule
    tokens, outs, finals = (q, k, v, rows(p.g), rows(p.beta)), [], []
    runs: Any = [tokens]
    if drafts := min(drafts, q.shape[1] - 1):
        lengths = [q.shape[1] - drafts] + [1] * drafts
        runs = zip(*(x.split(lengths, 1) for x in tokens), strict=True)
    for run in runs:
        out, state = rule(
            *run,
            a_log=p.a_log,
            dt_bias=p.dt_bias,
            initial_state=state,
            cu_seqlens=boundaries,
            **_OPTIONS,
        )
        outs.append(out)
        finals.append(state)
    out = torch.cat(outs, 1) if drafts else outs[0]
    return p.norm(out.view(p.norm_gate.shape), p.norm_gate), finals


def layer(
    project: Callable[[Module, torch.Tensor], Projected],
    self: Module,
    hidden_states: torch.Tensor,
    cache: Any = None,
    attention_mask: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cache_params: Any = None,
    **_: Any,
) -> torch.Tensor:
    """Earlier releases of transformers call the cache `cache_params`."""
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    p, cache = project(self, hidden_states), cache_params if cache is None else cache
    states: Any = None if cache is None else cache.layers[self.layer_idx]
    continues = states is not None and states.has_previous_state[0]
    records = states is not None and states.record_past
    if (
        continues
        and hidden_states.shape[1] == 1
        and max(p.key_size, p.norm_gate.shape[3]) <= _LARGEST_STEP_HEAD
        and not (records or torch.is_grad_enabled())
    ):
        out = _step(self, p, states)
    else:
        drafts = getattr(states, "recurrent_states_to_keep", 0) if records else 0
        out, finals = _whole(self, p, states if continues else None, cu_seq_lens_q, drafts)
        if states is not None:
            _remember(self, p, cache, finals)
    projected: torch.Tensor = p.out_projection(out.flatten(2))
    return projected
