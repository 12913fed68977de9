"""The delta rule's options, as the models of every serving engine have them."""

from typing import Any

import torch


def raw_gates(
    a_log: torch.Tensor, dt_bias: torch.Tensor, lower_bound: float | None = None
) -> dict[str, Any]:
    """For gates and beta as projected. KDA's `dt_bias` comes flat, and is larger than `a_log`."""
    heads = a_log.numel()
    bounded = {"gate": "bounded", "lower_bound": lower_bound}
    return {
        **({"gate": "softplus"} if lower_bound is None else bounded),
        "a_log": a_log.reshape(heads),
        "dt_bias": dt_bias.reshape(heads if dt_bias.numel() == heads else (heads, -1)),
        "l2norm": True,
        "beta_sigmoid": True,
        "state_layout": "vk",
    }


def heads_of(qkv: torch.Tensor, pool: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of q, k and v in a last axis that holds all three, for a pool of [slots, HV, V, K]."""
    _, heads, value_size, key_size = pool.shape
    width = (qkv.shape[-1] - heads * value_size) // 2
    q, k, v = torch.split(qkv, [width, width, heads * value_size], dim=-1)
    return (
        q.unflatten(-1, (width // key_size, key_size)),
        k.unflatten(-1, (width // key_size, key_size)),
        v.unflatten(-1, (heads, value_size)),
    )
