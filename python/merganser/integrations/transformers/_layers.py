"""Norms, the gated MLP and the loss."""

from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

import merganser.torch as mg
from merganser.integrations.transformers._modules import (
    Module,
    activation_of,
    is_plain_linear,
    is_quantised,
)
from merganser.integrations.transformers._packed import is_packed_linear
from merganser.integrations.transformers._support import (
    half_refusal,
    log_fallback,
    product_refusal,
    row_refusal,
)
from merganser.ops.activations import PlainActivation


def norm_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    weight = self.weight
    if type(weight) is torch.nn.Parameter and weight.dtype is dtype:
        return row_refusal(device, dtype)
    if is_quantised(weight):
        return "its weight is quantised"
    return row_refusal(device, torch.promote_types(dtype, weight.dtype))


def norm(self: Module, hidden_states: torch.Tensor) -> torch.Tensor:
    weight = self.weight
    dtype = torch.promote_types(hidden_states.dtype, weight.dtype)
    return mg.rms_norm(hidden_states, weight, eps=self.variance_epsilon, out_dtype=dtype)


def zero_centred_norm(self: Module, x: torch.Tensor) -> torch.Tensor:
    return mg.rms_norm(x, self.weight, eps=self.eps, weight_offset=1.0)


def gated_norm_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if self.activation not in ("silu", "swish", "sigmoid"):
        return "the norm's gate takes SiLU or a sigmoid"
    return norm_refusal(self, device, dtype)


def gated_norm(self: Module, hidden_states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return mg.rms_norm(
        hidden_states,
        self.weight,
        eps=self.variance_epsilon,
        gate=gate,
        gate_activation=self.activation,
    )


def _linear(
    layer: Module, x: torch.Tensor, activation: PlainActivation | None = None
) -> torch.Tensor:
    own = layer._parameters  # Decoding waits for the host, and a module's attributes are slow.
    return mg.linear(x, own["weight"], own["bias"], activation=activation)


def mlp_refusal(self: Module, device: torch.device, dtype: torch.dtype) -> str | None:
    if not activation_of(self):
        return f"no epilogue for {type(self.act_fn).__name__}"
    for name in ("gate_proj", "up_proj", "down_proj"):
        if is_plain_linear(layer := getattr(self, name)):
            return product_refusal(device, dtype, *layer.weight.shape)
    if is_packed_linear(self.gate_proj):
        return half_refusal(device, dtype)
    return "its projections are wrapped, hooked or quantised"


def mlp(self: Module, x: torch.Tensor) -> torch.Tensor:
    """`mg.mlp` wants the gates and the ups in one weight. Joining them would cost a copy in each
    call, or else parameters that share memory, which some checkpoint writers drop."""
    gates, ups, down = self.gate_proj, self.up_proj, self.down_proj
    if is_plain_linear(gates):
        gate = _linear(gates, x, activation_of(self))
    elif is_packed_linear(gates):
        gate = gates(x, activation_of(self))
    else:
        gate = self.act_fn(gates(x))
    hidden = gate * (_linear(ups, x) if is_plain_linear(ups) else ups(x))
    return _linear(down, hidden) if is_plain_linear(down) else down(hidden)


def causal_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """It needs no float32 copy of the logits. Transformers' reads no other keyword either."""
    if reason := row_refusal(logits.device, logits.dtype):
        log_fallback("the loss", reason)
        options: Any = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits, labels, vocab_size, *options)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = mg.cross_entropy(
        logits.reshape(-1, vocab_size),
        shift_labels.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    if isinstance(num_items_in_batch, torch.Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch
