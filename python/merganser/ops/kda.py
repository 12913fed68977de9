"""Kimi delta attention."""

from typing import Literal

from merganser.ops.spec import Arguments, Array, Frontend, Operator, Output, shape_of


def _outputs(arguments: Arguments) -> dict[str, Output]:
    q, v, boundaries = arguments["q"], arguments["v"], arguments["cu_seqlens"]
    state: tuple[int, ...] = ()
    if q.ndim == v.ndim == 4 and (boundaries is None or boundaries.ndim == 1):
        sequences = q.shape[0] if boundaries is None else max(boundaries.shape[0] - 1, 0)
        keys, values = q.shape[3], v.shape[3]
        matrix = (values, keys) if arguments["state_layout"] == "vk" else (keys, values)
        state = (sequences, v.shape[2], *matrix)
    return {"out": Output.like(v, q.dtype), "final_state": Output(state, "float32")}


KDA = Operator(
    "kda",
    _outputs,
    dense_rows=("q", "k", "v", "g"),
    merges_leading_axes=False,
    autocast=("q", "k", "v"),
)


def kda(
    frontend: Frontend[Array],
    /,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    gate: Literal["log", "softplus", "bounded"] = "log",
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float = -5.0,
    l2norm: bool = False,
    beta_sigmoid: bool = False,
    initial_state: Array | None = None,
    state_layout: Literal["kv", "vk"] = "kv",
    cu_seqlens: Array | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Kimi delta attention over whole sequences. For each token:

        S = diag(exp g) S;   S = S + beta k (v - S^T k)^T;   out = scale S^T q

    On a GPU, a log decay below -9.01 counts as -9.01: a token keeps at least 2^-13 of the state.

    B below may be any number of leading axes.

    Args:
        q, k: [B, T, H, K] in bfloat16 or float16 (on the CPU, also float32).
        v: [B, T, HV, V] in the same dtype. Value head i reads q and k of head i // (HV / H).
        g: [B, T, HV, K], 16-bit or float32.
        beta: [B, T, HV], 16-bit or float32.
        scale: K ** -0.5 by default.
        gate: how g becomes a log decay. "log": as given, at most 0.
            "softplus": -exp(a_log) * softplus(g + dt_bias).
            "bounded": lower_bound * sigmoid(exp(a_log) * (g + dt_bias)).
        a_log: [HV], for the softplus and bounded gates.
        dt_bias: [HV, K], for those gates; zero by default.
        lower_bound: for the bounded gate.
        l2norm: first scale each q and k by rsqrt(sum of squares + 1e-6).
        beta_sigmoid: beta holds logits.
        initial_state: one state for each sequence; zero by default.
        state_layout: states are [N, HV, K, V] with "kv" and [N, HV, V, K] with "vk".
        cu_seqlens: [N + 1] boundaries of sequences packed along T, with B = 1. Sequences may be
            empty. Rows outside the boundaries are ignored and give zeros.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        The output, [B, T, HV, V] in q's dtype, and the final states in float32.

    Raises:
        ValueError: a shape, dtype, device or option is wrong.
        NotImplementedError: no variant, or not the one named, can run the call.
    """
    # The leading axes that q and k share become one batch axis.
    lead = shape_of(q)[:-3]
    folds = len(lead) != 1 and len(shape_of(q)) >= 3 and shape_of(k)[:-3] == lead
    if folds:
        for name, x, rank in (("k", k, 3), ("v", v, 3), ("g", g, 3), ("beta", beta, 2)):
            if shape_of(x)[:-rank] != lead or len(shape_of(x)) < rank:
                expected = f"q's leading axes {list(lead)} and {rank} more"
                raise ValueError(f"[kda] {name}: expected {expected}, got {list(shape_of(x))}")
        batch = 1
        for size in lead:
            batch *= size

        def fold(x: Array) -> Array:
            return frontend.reshape(x, (batch, *shape_of(x)[len(lead) :]))

        q, k, v, g, beta = fold(q), fold(k), fold(v), fold(g), fold(beta)
        if (
            initial_state is not None
            and cu_seqlens is None
            and shape_of(initial_state)[:-3] == lead
        ):
            initial_state = fold(initial_state)

    out, state = frontend.call(
        KDA,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        a_log=a_log,
        dt_bias=dt_bias,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        scale=scale,
        gate=gate,
        lower_bound=lower_bound,
        l2norm=l2norm,
        beta_sigmoid=beta_sigmoid,
        state_layout=state_layout,
        implementation=implementation,
    )
    if folds:
        out = frontend.reshape(out, lead + shape_of(out)[1:])
        if cu_seqlens is None:
            state = frontend.reshape(state, lead + shape_of(state)[1:])
    return out, state
