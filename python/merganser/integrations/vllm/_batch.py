"""Runs a delta-rule layer on a batch as vLLM's GDNAttentionMetadata describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import merganser.torch as mg
from merganser.integrations._rule import heads_of

_NULL_SLOT = 0


class Tokens(NamedTuple):
    """A layer's projections, each with the tokens along its first axis."""

    qkv: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    norm_gate: torch.Tensor | None

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Tokens":
        gate = None if self.norm_gate is None else function(self.norm_gate)
        return Tokens(function(self.qkv), function(self.g), function(self.beta), gate)


def _on_rows(
    rows: torch.Tensor, run: Callable[..., None], batch: Any, tokens: Tokens, out: torch.Tensor
) -> None:
    part = out.new_empty(len(rows), *out.shape[1:])
    run(batch, tokens.map(lambda x: x.index_select(0, rows)), part)
    out.index_copy_(0, rows, part)


@dataclass(frozen=True)
class Core:
    """What lies between a layer's projections. Its norm applies to tokens that have a gate."""

    conv_pool: torch.Tensor
    """[slots, W - 1 + drafts, D]."""
    pool: torch.Tensor
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    norm: Any
    options: dict[str, Any]
    """Of the delta rule."""

    def run(self, batch: Any, tokens: Tokens, out: torch.Tensor) -> None:
        """`out` is [tokens, HV, V]. It may have more rows than the batch, as the tokens may."""
        count = batch.num_actual_tokens
        tokens, out = tokens.map(lambda x: x[:count]), out[:count]
        ordinary = self._prefill if batch.num_prefills else self._decode
        if not batch.num_spec_decodes:
            ordinary(batch, tokens, out)
        elif not (batch.num_prefills or batch.num_decodes):
            self._verify(batch, tokens, out)
        else:
            _on_rows(batch.spec_token_indx, self._verify, batch, tokens, out)
            _on_rows(batch.non_spec_token_indx, ordinary, batch, tokens, out)

    def _decode(self, batch: Any, tokens: Tokens, out: torch.Tensor) -> None:
        slots = batch.non_spec_state_indices_tensor[: len(out)]
        rows = len(slots)
        self._step(tokens.map(lambda x: x[:rows, None]), out[:rows, None], slots)

    def _verify(self, batch: Any, tokens: Tokens, out: torch.Tensor) -> None:
        rows = batch.num_spec_decodes
        self._step(
            tokens.map(lambda x: x[None]),
            out[None],
            batch.spec_state_indices_tensor[:rows],
            num_accepted=batch.num_accepted_tokens[:rows],
            cu_seqlens=batch.spec_query_start_loc[: rows + 1],
        )

    def _step(self, tokens: Tokens, out: torch.Tensor, slots: torch.Tensor, **rows: Any) -> None:
        qkv, g, beta, gate = tokens
        is_kda = g.ndim == 4
        rows["null_slot"] = _NULL_SLOT
        if gate is not None and self.conv_pool.dtype == qkv.dtype:
            (mg.kda_decode_step if is_kda else mg.gated_delta_rule_decode_step)(
                qkv,
                g,
                beta,
                gate,
                self.conv_pool,
                self.pool,
                conv_weight=self.conv_weight,
                conv_bias=self.conv_bias,
                norm_weight=self.norm.weight,
                gate_activation=self.norm.activation,
                eps=self.norm.eps,
                state_indices=slots,
                out=out,
                **rows,
                **self.options,
            )
            return
        first_slots = slots if slots.ndim == 1 else slots[:, 0]
        qkv = self._convolve(mg.causal_conv1d_decode, qkv, state_indices=first_slots, **rows)
        rule = mg.kda_decode if is_kda else mg.gated_delta_rule_decode
        self._recall(rule, tokens._replace(qkv=qkv), out, state_indices=slots, **rows)

    def _prefill(self, batch: Any, tokens: Tokens, out: torch.Tensor) -> None:
        """Any requests that decode beside the prompts are sequences of one token."""
        tokens, slots = tokens.map(lambda x: x[None]), batch.non_spec_state_indices_tensor
        sequences = {
            "cu_seqlens": batch.non_spec_query_start_loc,
            "state_indices": slots * batch.has_initial_state,  # The null slot reads as zero.
            "write_indices": slots,
            "null_slot": _NULL_SLOT,
        }
        if batch.checkpoint is not None:
            sequences["checkpoint_indices"] = batch.checkpoint.state_indices
            sequences["checkpoint_offsets"] = batch.checkpoint.checkpoint_offsets
        qkv = self._convolve(mg.causal_conv1d_prefill, tokens.qkv, **sequences)
        rule = mg.kda_prefill if tokens.g.ndim == 4 else mg.gated_delta_rule_prefill
        self._recall(rule, tokens._replace(qkv=qkv), out[None], **sequences)

    def _convolve(self, convolve: Any, qkv: torch.Tensor, **slots: Any) -> Any:
        filters = self.conv_weight, self.conv_bias
        return convolve(qkv, *filters, self.conv_pool, activation="silu", **slots)

    def _recall(self, rule: Any, tokens: Tokens, out: torch.Tensor, **slots: Any) -> None:
        qkv, g, beta, gate = tokens
        inputs = *heads_of(qkv, self.pool), g, beta, self.pool
        recalled = rule(*inputs, out=out if gate is None else None, **slots, **self.options)
        if gate is not None:
            norm = self.norm
            options = {"gate_activation": norm.activation, "eps": norm.eps}
            mg.rms_norm(recalled, norm.weight, gate=gate, out=out, **options)
