"""The decode cases: one bfloat16 token for each row, K = V = 128, l2norm and beta sigmoid fused.

KDA has the bounded gate. The gated delta rule has the softplus gate and half as many key heads.
The fused steps add a convolution of width 4 and a norm with a silu gate. gdn_step takes any
number of key heads, and times one of 16 calls in a graph, each on its own weights and states.
"""

import importlib.util
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import merganser.torch as mg
from merganser.bench.case import Contender, Family, Outputs, Workload

HEAD_SIZE = 128
CALLS = 16  # in one graph
_SHAPE = re.compile(
    r"B(?P<batch>[1-9]\d*)_H(?P<heads>[1-9]\d*)(?P<vk>_vk)?(?P<bf16>_bf16)?(?P<indexed>_indexed)?"
)
_F = torch.nn.functional
Inputs = dict[str, Any]


class Shape(NamedTuple):
    batch: int
    key_heads: int
    heads: int
    vk: bool = False
    bf16: bool = False
    indexed: bool = True


def _inputs(is_kda: bool, shape: Shape, generator: torch.Generator) -> Inputs:
    def normal(*size: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=generator.device, dtype=dtype)

    batch, key_heads, heads = shape[:3]
    gates = (heads, HEAD_SIZE) if is_kda else (heads,)
    state_dtype = torch.bfloat16 if shape.bf16 else torch.float32
    return {
        "q": normal(batch, 1, key_heads, HEAD_SIZE),
        "k": normal(batch, 1, key_heads, HEAD_SIZE),
        "v": normal(batch, 1, heads, HEAD_SIZE),
        "g": normal(batch, 1, *gates),
        "beta": normal(batch, 1, heads),
        "state": normal(batch, heads, HEAD_SIZE, HEAD_SIZE, dtype=state_dtype),
        "state_indices": normal(batch).argsort().int() if shape.indexed else None,
        "a_log": normal(heads, dtype=torch.float32),
        "dt_bias": normal(*gates, dtype=torch.float32),
        "gate": "bounded" if is_kda else "softplus",
        "l2norm": True,
        "beta_sigmoid": True,
        "state_layout": "vk" if shape.vk else "kv",
    }


def _slots(inputs: Inputs) -> torch.Tensor | slice:
    indices: torch.Tensor | None = inputs["state_indices"]
    return slice(None) if indices is None else indices


def _plain_decode(inputs: Inputs) -> Outputs:
    """The output and the pool, in float32."""
    q, k, v, g, beta = (inputs[name][:, 0].float() for name in ("q", "k", "v", "g", "beta"))
    q, k = (_F.normalize(x, dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    rate, x = inputs["a_log"].exp()[:, None], (g + inputs["dt_bias"]).view(*beta.shape, -1)
    g = -5 * (rate * x).sigmoid() if inputs["gate"] == "bounded" else -rate * _F.softplus(x)
    pool = inputs["state"].to(torch.float32, copy=True)
    states = pool.mT if inputs["state_layout"] == "vk" else pool
    state = states[_slots(inputs)] * g.exp()[..., None]
    update = beta.sigmoid()[..., None] * (v - (state * k[..., None]).sum(-2))
    state += k[..., None] * update[..., None, :]
    states[_slots(inputs)] = state
    return HEAD_SIZE**-0.5 * (state * q[..., None]).sum(-2)[:, None], pool


def _fla(is_kda: bool, inputs: Inputs) -> Contender:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
    from fla.ops.kda import fused_recurrent_kda

    return partial(
        partial(fused_recurrent_kda, lower_bound=-5.0)
        if is_kda
        else fused_recurrent_gated_delta_rule,
        **{name: inputs[name] for name in ("q", "k", "v", "g", "beta")},
        A_log=inputs["a_log"],
        dt_bias=inputs["dt_bias"].flatten(),
        initial_state=inputs["state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=inputs["state_layout"] == "vk",
    )


def pools_of(inputs: Inputs) -> list[torch.Tensor]:
    return [inputs[name] for name in ("conv_state", "state") if name in inputs]


def restorer(calls: Sequence[Inputs]) -> Callable[[], object]:
    """A function that puts back what the calls' pools hold now."""
    pairs = [(pool, pool.clone()) for inputs in calls for pool in pools_of(inputs)]
    return lambda: [pool.copy_(original) for pool, original in pairs]


def _in_place(
    function: Callable[..., torch.Tensor],
    calls: Sequence[Inputs],
    expected: Outputs,
    peers: dict[str, Callable[[], Contender]],
) -> Workload:
    tensors = [x for x in calls[0].values() if isinstance(x, torch.Tensor)]
    return Workload(
        ours=lambda: tuple(x for inputs in calls for x in (function(**inputs), *pools_of(inputs))),
        peers=peers,
        expected=expected,
        tolerance=2**-8,
        least_bytes=sum(x.nbytes for x in (*tensors, *pools_of(calls[0])))
        + 2 * expected[0].numel(),
        restore=restorer(calls),
        calls=len(calls),
    )


def _decode(
    is_kda: bool, shape: Shape, device: torch.device, implementation: str | None
) -> Workload:
    inputs = _inputs(is_kda, shape, torch.Generator(device).manual_seed(0))
    has_fla = device.type == "cuda" and not shape.indexed and importlib.util.find_spec("fla")
    return _in_place(
        mg.kda_decode if is_kda else mg.gated_delta_rule_decode,
        [inputs | {"implementation": implementation}],
        _plain_decode(inputs),
        {"fla": partial(_fla, is_kda, inputs)} if has_fla else {},
    )


def step_inputs(is_kda: bool, shape: Shape, generator: torch.Generator) -> Inputs:
    inputs = _inputs(is_kda, shape, generator)
    q, k, v = (inputs.pop(name) for name in ("q", "k", "v"))
    qkv = torch.cat([x.flatten(2) for x in (q, k, v)], dim=-1)
    batch, _, channels = qkv.shape
    normal = partial(torch.randn, generator=generator, device=qkv.device, dtype=qkv.dtype)
    return inputs | {
        "qkv": qkv,
        "norm_gate": normal(v.shape),
        "conv_state": normal(batch, 3, channels),
        "conv_weight": normal(channels, 4),
        "norm_weight": normal(HEAD_SIZE),
    }


def plain_step(inputs: Inputs) -> Outputs:
    """The output and both pools, in float32."""
    qkv, gate = inputs["qkv"], inputs["norm_gate"]
    history = inputs["conv_state"].to(torch.float32, copy=True)
    window = torch.cat([history[_slots(inputs)], qkv], dim=1)
    history[_slots(inputs)] = window[:, 1:]
    convolved = _F.silu((window * inputs["conv_weight"].T).sum(1)).to(qkv.dtype)
    heads, value_heads = convolved.reshape(len(qkv), 1, -1, HEAD_SIZE), gate.shape[2]
    q, k = heads[:, :, :-value_heads].chunk(2, 2)
    out, pool = _plain_decode(inputs | {"q": q, "k": k, "v": heads[:, :, -value_heads:]})
    out = _F.rms_norm(out, (HEAD_SIZE,), inputs["norm_weight"].float(), eps=1e-6)
    return out * _F.silu(gate.float()), history, pool


def _step(
    is_kda: bool, shape: Shape, device: torch.device, implementation: str | None, count: int = 1
) -> Workload:
    generator = torch.Generator(device).manual_seed(0)
    calls = [step_inputs(is_kda, shape, generator) for _ in range(count)]
    return _in_place(
        mg.kda_decode_step if is_kda else mg.gated_delta_rule_decode_step,
        [inputs | {"implementation": implementation} for inputs in calls],
        tuple(x for inputs in calls for x in plain_step(inputs)),
        {},
    )


def _family(
    name: str, shapes: tuple[str, ...], make: Callable[..., Workload], *, is_kda: bool
) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        match = _SHAPE.fullmatch(shape)
        if match is None:
            raise ValueError("expected B<rows>_H<heads>, then optionally _vk, _bf16 and _indexed")
        batch, heads = int(match["batch"]), int(match["heads"])
        key_heads = heads if is_kda or heads % 2 else heads // 2
        options = {name: bool(match[name]) for name in ("vk", "bf16", "indexed")}
        return partial(make, is_kda, Shape(batch, key_heads, heads, **options))

    return Family(name, standard_shapes=shapes, cpu_shapes=("B1_H32",), parse=parse)


def _parse_steps(shape: str) -> Callable[[torch.device, str | None], Workload]:
    match = re.fullmatch(r"B([1-9]\d*)_H([1-9]\d*)_HV([1-9]\d*)", shape)
    if match is None or int(match[3]) % int(match[2]):
        raise ValueError("expected B<rows>_H<key heads>_HV<value heads>, with HV a multiple of H")
    batch, key_heads, heads = map(int, match.groups())
    return partial(_step, False, Shape(batch, key_heads, heads), count=CALLS)


_BATCHES = ("B1_H32", "B64_H32", "B256_H32")
_POOLS = ("B1_H32_indexed", "B64_H32_indexed", "B64_H32_vk", "B64_H32_bf16", "B64_H32_vk_bf16")
FOLDER = "delta"
FAMILIES = [
    _family("kda_decode", _BATCHES + _POOLS, _decode, is_kda=True),
    _family("gdn_decode", _BATCHES, _decode, is_kda=False),
    _family("kda_decode_step", _BATCHES, _step, is_kda=True),
    _family("gdn_decode_step", _BATCHES, _step, is_kda=False),
    Family(
        "gdn_step",
        ("B1_H16_HV64", "B1_H16_HV48", "B1_H16_HV32", "B64_H16_HV64"),
        ("B2_H1_HV3",),
        _parse_steps,
    ),
]
