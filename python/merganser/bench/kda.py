"""KDA and the gated delta rule: K = V = 128, l2norm and beta sigmoid fused, float32 states."""

import importlib.util
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from merganser.bench.case import Contender, Family, Outputs, Workload
from merganser.torch import gated_delta_rule, gated_delta_rule_prefill, kda, kda_prefill

_SIZE = 128
_PACKED_LENGTHS = (1300, 547, 2048, 963, 271, 3063)
_SHAPE = re.compile(
    r"(?:(?:(?P<batch>[1-9]\d*)x|B(?P<rows>[1-9]\d*)_T|T)(?P<tokens>[1-9]\d*)|varlen)"
    r"(?:_H(?P<heads>[1-9]\d*))?(?:_(?P<gate>softplus|log))?(?P<fp32>_fp32)?"
)
_DEFAULT_HEADS = 32


def _inputs(head_gates: bool, shape: re.Match[str], device: torch.device) -> dict[str, Any]:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=dtype)

    batch, heads = int(shape["batch"] or shape["rows"] or 1), int(shape["heads"] or _DEFAULT_HEADS)
    length = shape["tokens"]
    rows = (batch, int(length or sum(_PACKED_LENGTHS)), heads)
    sequences = batch if length else len(_PACKED_LENGTHS)
    # As in Qwen3-Next, the gated delta rule has two value heads to a key head.
    key_rows = (*rows[:2], heads // 2 if head_gates and heads % 2 == 0 else heads)
    channels = () if head_gates else (_SIZE,)
    arguments: dict[str, Any] = {
        "q": normal(*key_rows, _SIZE),
        "k": normal(*key_rows, _SIZE),
        "v": normal(*rows, _SIZE),
        "g": normal(*rows, *channels, dtype=torch.float32 if shape["fp32"] else torch.bfloat16),
        "beta": normal(*rows),
        "initial_state": normal(sequences, heads, _SIZE, _SIZE, dtype=torch.float32),
        "gate": shape["gate"] or ("log" if head_gates else "bounded"),
        "l2norm": True,
        "beta_sigmoid": True,
    }
    if arguments["gate"] == "log":
        arguments["g"] = torch.nn.functional.logsigmoid(arguments["g"])
    else:
        arguments["a_log"] = normal(heads, dtype=torch.float32)
        arguments["dt_bias"] = normal(heads, *channels, dtype=torch.float32)
    if not length:
        arguments["cu_seqlens"] = torch.tensor(
            [0, *itertools.accumulate(_PACKED_LENGTHS)], device=device
        )
    return arguments


def _fla(arguments: dict[str, Any]) -> Contender:
    from fla.ops.kda import chunk_kda

    gate = arguments["gate"]
    boundaries = arguments.get("cu_seqlens")
    options = (
        {}
        if gate == "log"
        else {"A_log": arguments["a_log"], "dt_bias": arguments["dt_bias"].flatten()}
    )
    return partial(
        chunk_kda,
        **{name: arguments[name] for name in ("q", "k", "v", "g", "beta", "initial_state")},
        **options,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_gate_in_kernel=gate != "log",
        safe_gate=gate == "bounded",
        lower_bound=-5.0 if gate == "bounded" else None,
        cu_seqlens=boundaries,
        cu_seqlens_cpu=None if boundaries is None else boundaries.cpu(),
    )


def _flash_kda(arguments: dict[str, Any]) -> Contender:
    import flash_kda

    # Its states are [N, H, V, K]. Transposing the input stays outside the timing.
    initial_state = arguments["initial_state"].mT.contiguous()

    def run() -> Outputs:
        out, state = torch.empty_like(arguments["v"]), torch.empty_like(initial_state)
        flash_kda.fwd(
            *(arguments[name] for name in ("q", "k", "v", "g", "beta")),
            _SIZE**-0.5,
            out,
            A_log=arguments["a_log"],
            dt_bias=arguments["dt_bias"],
            lower_bound=-5.0,
            initial_state=initial_state,
            final_state=state,
            cu_seqlens=arguments.get("cu_seqlens"),
        )
        return out, state.mT

    return run


def _peers(arguments: dict[str, Any]) -> dict[str, Callable[[], Contender]]:
    peers = {"fla": _fla} if arguments["q"].is_cuda else {}
    if peers and arguments["gate"] == "bounded" and arguments["g"].dtype == torch.bfloat16:
        peers["flash_kda"] = _flash_kda
    return {
        name: partial(make, arguments)
        for name, make in peers.items()
        if importlib.util.find_spec(name)
    }


def _train(
    function: Callable[..., Outputs], arguments: dict[str, Any], upstream: torch.Tensor
) -> Outputs:
    """The outputs, and the gradient of every floating input."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    with torch.enable_grad():
        out, state = function(**arguments | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream.to(out))
    return out.detach(), state.detach(), *gradients


def _workload(
    head_gates: bool,
    trains: bool,
    shape: re.Match[str],
    device: torch.device,
    implementation: str | None,
) -> Workload:
    arguments = _inputs(head_gates, shape, device)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    # The CPU tier in float32 is the plain recurrence, which the tests hold to float64.
    on_cpu: dict[str, Any] = {
        name: x.cpu().float() if x.is_floating_point() else x.cpu() for name, x in tensors.items()
    }
    function = gated_delta_rule if head_gates else kda
    read, written = (
        sum(x.nbytes for x in tensors.values()),
        tensors["v"].nbytes + tensors["initial_state"].nbytes,
    )
    ours: dict[str, Any] = arguments | {"implementation": implementation}
    if not trains:
        return Workload(
            ours=partial(function, **ours),
            peers={} if head_gates else _peers(arguments),
            expected=function(**arguments | on_cpu),
            tolerance=0.01,
            least_bytes=read + written,
        )
    upstream = tensors["v"].flip(1)
    return Workload(
        ours=partial(_train, function, ours, upstream),
        peers={},
        expected=_train(function, arguments | on_cpu, upstream),
        tolerance=0.02,
        least_bytes=3 * read + written + upstream.nbytes,
    )


def _on_pool(
    head_gates: bool, shape: re.Match[str], device: torch.device, implementation: str | None
) -> Workload:
    """The sequences take the pool's slots in reverse."""
    whole = _workload(head_gates, False, shape, device, implementation)
    arguments = _inputs(head_gates, shape, device)
    before = arguments.pop("initial_state").flip(0)
    pool, slots = before.clone(), torch.arange(len(before), device=device).flip(0)
    function = gated_delta_rule_prefill if head_gates else kda_prefill
    arguments |= {"state": pool, "state_indices": slots, "implementation": implementation}
    return replace(
        whole,
        ours=lambda: (function(**arguments), pool),
        peers={},
        restore=lambda: pool.copy_(before),
        comparable=lambda outputs: (outputs[0], outputs[1][slots]),
    )


def _family(name: str, *shapes: str) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        match = _SHAPE.fullmatch(shape)
        if match is None:
            raise ValueError(
                "expected T<tokens>, B<batch>_T<tokens>, <batch>x<tokens> or varlen, "
                "then optionally _H<heads>, _softplus or _log, and _fp32"
            )
        if name.endswith("prefill"):
            return partial(_on_pool, name.startswith("gdn"), match)
        return partial(_workload, name.startswith("gdn"), name.endswith("train"), match)

    return Family(
        name,
        standard_shapes=shapes,
        cpu_shapes=("T512_H32",) if name == "kda_fwd" else ("T512_H4",),
        parse=parse,
    )


FOLDER = "delta"
FAMILIES = [
    _family(
        "kda_fwd",
        "T8192_H96",
        "T8192_H32",
        "T8192_H12",
        "varlen_H96",
        "8x1024_H96",
        "T65536_H12",
        "T512_H32",
        "T8192_H48",
        "T8192_H96_softplus",
        "T8192_H96_log",
        "T8192_H96_fp32",
    ),
    _family("kda_train", "B1_T8192_H32", "B4_T4096_H32", "varlen_H32"),
    _family("kda_prefill", "varlen_H32"),
    _family("gdn_fwd", "T8192", "T32768"),
    _family("gdn_train", "T8192"),
    _family("gdn_prefill", "varlen"),
]
