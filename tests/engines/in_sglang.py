"""SGLang's dispatchers of linear-attention kernels, hooked by its own plug-in loader."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace

import torch

from cases import decode, prefill
from engines.loading import loading
from engines.scenario import SIZE, Scenario, gate_options, integers, normal_on, on_cpu

DISTRIBUTION = "sglang"
LINEAR = "sglang.srt.layers.attention.linear"
REAL = [
    "sglang.srt.environ",
    "sglang.srt.plugins*",
    *(f"{LINEAR}.{x}" for x in ("kda_backend", "gdn_backend", "utils")),
    *(f"{LINEAR}.kernels.{x}" for x in ("kernel_backend", "kda_triton", "gdn_triton")),
    "sglang.kernels.ops.attention.fla.*",
    "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent",
]


def stand_ins():
    def release():
        return tuple(map(int, torch.__version__.split(".")[:2]))

    return {
        "sglang.srt.utils": {"is_cuda": lambda: True},
        "sglang.srt.utils.common": {"torch_release": release()},
        "sglang.srt.utils.custom_op": {
            "register_custom_op": lambda function=None, **_: function or (lambda f: f)
        },
        "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": lambda: False},
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: False},
    }


@contextmanager
def loaded():
    with loading(("sglang", "msgspec"), REAL, stand_ins(), "merganser.integrations.sglang"):
        import_module("sglang.srt.plugins").load_plugins()
        yield


def dispatchers(rule):
    """The plug-in's, and one as SGLang makes it."""
    kind = getattr(import_module(f"{LINEAR}.{rule}_backend"), f"{rule.upper()}KernelDispatcher")
    backends = [import_module(f"{LINEAR}.utils").LinearAttnKernelBackend.TRITON] * 3
    own = object.__new__(kind)
    kind.__init__.__wrapped__(own, *backends)
    return kind(*backends), own


def operands(rule, tokens, slots, sizes, device):
    normal, heads = normal_on(device), sizes.heads
    key_heads, channels = (heads, SIZE) if rule == "kda" else (heads // 2, 1)
    qkv = normal(tokens, (2 * key_heads + heads) * SIZE, dtype=sizes.dtype)
    parts = qkv.view(1, tokens, -1, SIZE).split([key_heads, key_heads, heads], 2)
    return SimpleNamespace(
        qkv=qkv,
        parts=dict(zip("qkv", parts, strict=True)),
        a=normal(tokens, heads * channels, dtype=sizes.dtype),
        b=normal(tokens, heads, dtype=sizes.dtype),
        gates={"A_log": normal(heads) / 2, "dt_bias": normal(heads * channels) - 3},
        pool=normal(slots, heads, SIZE, SIZE),
    )


def decoding(rule, lower_bound, packed, sizes, device):
    rows, heads = sizes.rows, sizes.heads
    x = operands(rule, rows, rows + 1, sizes, device)
    slots = integers([*range(rows, 1, -1), -1 if packed and rows > 1 else 1], device)
    call = {"a": x.a, "b": x.b, "ssm_states": x.pool, "cache_indices": slots, **x.gates}
    if rule == "kda":
        call["lower_bound"] = lower_bound
    if packed:
        call |= {"mixed_qkv": x.qkv, "scale": SIZE**-0.5, "num_v_heads": heads, "head_v_dim": SIZE}
    else:
        call |= {**x.parts, "query_start_loc": integers(range(rows + 1), device)}

    def expected():
        tokens = {name: part.transpose(0, 1) for name, part in x.parts.items()}
        tokens |= {"g": x.a.view(rows, 1, heads, -1).squeeze(3), "beta": x.b[:, None]}
        out, pool = decode.reference(
            **on_cpu({**tokens, "state": x.pool, "state_indices": slots}),
            **gate_options(*x.gates.values(), lower_bound),
        )
        return [out.transpose(0, 1), pool]

    method = "packed_decode" if packed else "decode"
    ours, theirs = (partial(getattr(each, method), **call) for each in dispatchers(rule))
    return Scenario(ours, theirs, expected, [x.pool])


def extending(rule, lower_bound, tracked, sizes, device, padding=0):
    lengths = (*sizes.prompts, *[0] * padding)
    count, heads = len(lengths), sizes.heads
    x = operands(rule, sum(sizes.prompts), count + 1, sizes, device)
    tokens = x.parts | {"g": x.a.view(1, len(x.a), heads, -1).squeeze(3), "beta": x.b[None]}
    boundaries = integers([0, *accumulate(lengths)], device)
    slots = integers([*range(count - padding)[::-1], *[-1] * padding], device)
    call = {"ssm_states": x.pool, "cache_indices": slots, "query_start_loc": boundaries}
    if rule == "kda":
        call |= {**x.gates, "lower_bound": lower_bound, "beta_is_raw": True}
        call["return_intermediate_states"] = tracked
        options = gate_options(*x.gates.values(), lower_bound)
    else:
        tokens |= {"g": -(tokens["g"].float() - 3).exp(), "beta": tokens["beta"].float().sigmoid()}
        options = {"l2norm": True, "state_layout": "vk"}
    # A sequence of under a chunk has its first state for a snapshot.
    chunks = integers([(n - 1) // 64 for n in lengths], device)
    snapshots = x.pool.new_zeros(count if tracked else 0, *x.pool.shape[1:])
    if tracked:
        call |= {"track_state": snapshots, "track_chunk_idx": chunks}

    def run(dispatcher):
        result = dispatcher.extend(**tokens, **call)
        return result[0] if isinstance(result, tuple) else result

    def expected():
        given = {"cu_seqlens": boundaries, "state_indices": slots}
        if tracked:
            given |= {"checkpoint_indices": count + 1 + torch.arange(count)}
            given |= {"checkpoint_offsets": 64 * chunks}
        both = torch.cat([x.pool, snapshots]).cpu()
        out, both = prefill.reference(both, **on_cpu(tokens | given), **options)
        return [out, both[: count + 1], both[count + 1 :]]

    ours, theirs = (partial(run, each) for each in dispatchers(rule))
    return Scenario(ours, theirs, expected, [x.pool, snapshots])


SCENARIOS = {
    f"{name}-{step}": partial(make, rule, lower_bound, option)
    for name, rule, lower_bound in (
        ("kda", "kda", None),
        ("kda_bounded", "kda", -5.0),
        ("gdn", "gdn", None),
    )
    for step, make, option in (
        ("prefill", extending, False),
        ("checkpoints", extending, True),
        ("decode", decoding, True),
        ("unpacked_decode", decoding, False),
    )
}
