"""TokenSpeed's paged attention, chosen by its own registry."""

from functools import partial
from importlib import import_module

from cases.paged import reference
from engines import in_tokenspeed, paged
from engines.in_tokenspeed import OPS
from engines.scenario import SIZE, Scenario, normal_on, on_cpu

DISTRIBUTION = in_tokenspeed.DISTRIBUTION
REAL = [*in_tokenspeed.REAL, *(f"{OPS}.mha{x}" for x in ("", ".triton", "._triton.[dp]*"))]
loaded = partial(in_tokenspeed.loaded, parts="attention", families=["mha"], real=REAL)


def scenario(step, sizes, device, window=None, softcap=None, sinks=False, **changes):
    normal, queries = normal_on(device, device), paged.queries_for(step, sizes)
    batch, ops = paged.batch(queries, sizes, device), import_module(f"{OPS}.mha")
    q = normal(sum(queries), sizes.heads, SIZE, dtype=sizes.dtype)
    caches = normal(2, batch.pages, paged.PAGE, paged.key_heads(sizes), SIZE, dtype=sizes.dtype)
    sinks = normal(sizes.heads) + 3 if sinks else None
    call = {
        "q": q,
        "k_cache": caches[0],
        "v_cache": caches[1],
        "page_table": batch.tables["page_table"],
        "cache_seqlens": batch.tables["kv_lens"],
        "max_seqlen_q": max(queries),
        "max_seqlen_k": paged.MOST_KEYS,
        "window_left": -1 if window is None else window,
        "logit_cap": softcap or 0.0,
        "sinks": sinks,
    }
    attend = ops.mha_decode_with_kvcache
    if step == "prefill":
        attend = ops.mha_extend_with_kvcache
        call |= {"cu_seqlens_q": batch.tables["cu_seqlens_q"], "cu_seqlens_kv": None}
        call["is_causal"] = True
    run = partial(attend, **call | changes)

    def expected():
        options = on_cpu(batch.tables | {"window": window, "softcap": softcap, "sinks": sinks})
        return reference(q[None].cpu(), *caches.cpu(), **options)[0]

    return Scenario(run, partial(run, solution="triton"), expected, [])


OPTIONS = {"window": 20, "softcap": 2.0, "sinks": True}
SCENARIOS = {
    **{step: partial(scenario, step) for step in ("decode", "prefill")},
    **{f"options-{step}": partial(scenario, step, **OPTIONS) for step in ("verify", "prefill")},
}
