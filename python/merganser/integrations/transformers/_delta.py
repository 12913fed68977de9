"""The layers of Kimi delta attention and of gated delta nets.

Transformers' own hooks are whole libraries, chosen at import, and are given gates that it has
already worked out and keys that it has repeated. So the layer's `forward` is replaced.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import Cache

import merganser.torch as mg
from merganser.integrations.transformers._layers import gated_norm_refusal
from merganser.integrations.transformers._modules import (
    Module,
    can_bypass,
    is_from,
    is_offloaded,
    is_quantised,
)
from merganser.integrations.transformers._packing import boundaries_of_call
from merganser.integrations.transformers._support import (
    LARGEST_HEAD,
    half_refusal,
    log_fallback,
    on_gpu,
    operand_dtype,
)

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
    shape = (*x.shape[:2], *heads)
    return Projected(
        (self.q_proj(x), self.k_proj(x), self.v_proj(x)),
        self.head_dim,
        forget.f_b_proj(forget.f_a_proj(x)).view(shape),
        self.b_proj(x),
        forget.A_log.flatten(),
        forget.dt_bias.view(heads),
        self.g_b_proj(self.g_a_proj(x)).view(shape),
        self.o_norm,
        self.o_proj,
    )


def _qwen(
    self: Module, qkv: Sequence[torch.Tensor], z: torch.Tensor, b: torch.Tensor, a: torch.Tensor
) -> Projected:
    return Projected(
        qkv, self.head_k_dim, a, b, self.A_log, self.dt_bias, z, self.norm, self.out_proj
    )


def _pair(by_head: torch.Tensor) -> Sequence[torch.Tensor]:
    """[B, T, H, 2n] as two of [B, T, Hn], with one copy."""
    batch, length, heads, size = by_head.shape
    halves = by_head.view(batch, length, heads, 2, size // 2).permute(3, 0, 1, 2, 4)
    return halves.flatten(3).unbind()


def qwen3_next(self: Module, x: torch.Tensor) -> Projected:
    if x.shape[1] == 1:  # Decoding waits for the host, so half as many launches are worth having.
        by_head, keys = (x.shape[0], 1, self.num_k_heads, -1), 2 * self.head_k_dim
        qkvz = self.in_proj_qkvz(x).view(by_head)
        v, z = _pair(qkvz[..., keys:])
        z = z.view(x.shape[0], 1, -1, self.head_v_dim)
        b, a = _pair(self.in_proj_ba(x).view(by_head))
        return _qwen(self, (*_pair(qkvz[..., :keys]), v), z, b, a)
    *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
    return _qwen(self, [part.flatten(2) for part in qkv], z, b, a)


def qwen3_5(self: Module, x: torch.Tensor) -> Projected:
    qkv = self.in_proj_qkv(x).split((self.key_dim, self.key_dim, self.value_dim), -1)
    z = self.in_proj_z(x).unflatten(-1, (-1, self.head_v_dim))
    return _qwen(self, qkv, z, self.in_proj_b(x), self.in_proj_a(x))


def _is_plain(child: Module) -> bool:
    return is_from("transformers", type(child)) and can_bypass(child)


def refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if self.activation not in ("silu", "swish") or not 2 <= self.conv_kernel_size <= 4:
        return "the convolution takes a width of 2 to 4 and SiLU"
    convolution, forget = self.conv1d, self._modules.get("forget_gate")
    if is_offloaded(convolution) or is_quantised(convolution.weight):
        return "its convolution is offloaded or quantised"
    if forget is not None and not _is_plain(forget):
        return "its forget gate is wrapped or hooked"
    size = max(self.head_k_dim, self.head_v_dim) if forget is None else self.head_dim
    if size > LARGEST_HEAD and on_gpu(device):
        return "on a GPU, heads are at most 256 wide"
    return half_refusal(device, dtype)


def _step(self: Module, p: Projected, states: Any) -> torch.Tensor:
    step: Any = mg.kda_decode_step if p.g.ndim == 4 else mg.gated_delta_rule_decode_step
    convolution = self.conv1d
    out: torch.Tensor = step(
        torch.cat(list(p.qkv), -1),
        p.g,
        p.beta,
        p.norm_gate,
        states.conv_states[0][..., 1:].mT,  # Transformers keeps one token more than it reads.
        states.recurrent_states[0],
        conv_weight=convolution.weight.squeeze(1),
        conv_bias=convolution.bias,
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


def _run(
    project: Callable[[Module, torch.Tensor], Projected],
    self: Module,
    hidden_states: torch.Tensor,
    cache: Any,
    attention_mask: torch.Tensor | None,
    boundaries: torch.Tensor | None,
) -> torch.Tensor:
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    p = project(self, hidden_states)
    states: Any = None if cache is None else cache.layers[self.layer_idx]
    continues = states is not None and states.has_previous_state[0]
    records = states is not None and states.record_past
    if (
        continues
        and hidden_states.shape[1] == 1
        and max(p.key_size, p.norm_gate.shape[3]) <= _LARGEST_STEP_HEAD
        and not (records or torch.is_grad_enabled())
        and _is_plain(p.norm)
        and not gated_norm_refusal(p.norm, p.g.device, p.g.dtype)
    ):
        out = _step(self, p, states)
    else:
        drafts = getattr(states, "recurrent_states_to_keep", 0) if records else 0
        out, finals = _whole(self, p, states if continues else None, boundaries, drafts)
        if states is not None:
            _remember(self, p, cache, finals)
    projected: torch.Tensor = p.out_projection(out.flatten(2))
    return projected


def each_alone(
    forward: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    *positional: Any,
    **named: Any,
) -> torch.Tensor:
    """For a layer that is left, whose convolution or rule may not know of packed sequences."""
    boundaries = boundaries_of_call(hidden_states, named)
    if boundaries is None:
        return forward(hidden_states, *positional, **named)
    named = {
        k: x for k, x in named.items() if not k.startswith(("cu_seq", "max_length", "seq_idx"))
    }
    mask = named.pop("attention_mask", None)
    if mask is not None:
        hidden_states = hidden_states * mask[..., None].to(hidden_states.dtype)
    sequences = hidden_states.flatten(0, 1).split(boundaries.diff().tolist())
    outs = [forward(x[None], *positional, **named) for x in sequences if len(x)]
    return torch.cat(outs, 1).view(*hidden_states.shape[:2], -1)


def own_layer(self: Module, *positional: Any, **named: Any) -> torch.Tensor:
    return each_alone(partial(type(self).forward, self), *positional, **named)


def layer(
    project: Callable[[Module, torch.Tensor], Projected],
    self: Module,
    hidden_states: torch.Tensor,
    cache: Any = None,
    attention_mask: torch.Tensor | None = None,
    cache_params: Any = None,
    **named: Any,
) -> torch.Tensor:
    """Earlier releases of transformers call the cache `cache_params`."""
    cache = cache_params if cache is None else cache
    if cache is not None and not isinstance(cache, Cache):
        log_fallback("a delta layer", "its cache is a paged one")
        theirs: torch.Tensor = type(self).forward(
            self, hidden_states, cache, attention_mask, **named
        )
        return theirs
    if reason := refusal(self, hidden_states.device, operand_dtype(hidden_states)):
        log_fallback("a delta layer", reason)
        return own_layer(self, hidden_states, cache, attention_mask=attention_mask, **named)
    boundaries = boundaries_of_call(hidden_states, named)
    return _run(project, self, hidden_states, cache, attention_mask, boundaries)
