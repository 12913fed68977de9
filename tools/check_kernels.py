"""Checks the machine code in a built library, which is all that a machine with no GPU can do."""

import argparse
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from code_keys import cuobjdump

# The cards that each tier is built for, by the major number of their compute capability.
SM80 = frozenset(range(8, 20))
SM90 = frozenset({9})
SM100 = frozenset({10})
SM120 = frozenset({9, 12})


@dataclass(frozen=True)
class Rule:
    kernel: str
    """Part of the mangled name."""
    instructions: tuple[str, ...]
    generations: frozenset[int] = SM80
    tuned: bool = False
    """Then it may not spill registers."""


RULES = (
    Rule("kda_sm90_kernel", ("HGMMA", "UTMALDG", "USETMAXREG", "LDSM", "STSM"), SM90, tuned=True),
    Rule("kda_sm90_scan_kernel", ("HGMMA", "HMMA", "UTMALDG", "USETMAXREG"), SM90),
    Rule("kda_sm90_checkpoints_kernel", ("HGMMA", "UTMALDG", "USETMAXREG"), SM90),
    # CUTLASS compiles to a trap whatever it takes the architecture to lack, so each stage is here:
    # scheduling, tensor memory, loads, the product, reading the sums and storing them.
    Rule(
        "Tcgen05Kernel",
        ("UGETNEXTWORKID", "UTCATOMSWS", "UTMALDG", "UTCHMMA.2CTA", "LDTM", "UTMASTG"),
        SM100,
        tuned=True,
    ),
    Rule("kda_gradients_kernel", ("HMMA.16816.F32.BF16", "MOVM")),
    Rule("gdn_gradients_kernel", ("HGMMA", "UTMALDG", "UBLKCP", "USETMAXREG"), SM90),
    Rule("kda_finish_kernel", ()),
    Rule("kda_sm80_kernel", ("HMMA.16816.F32.BF16", "LDSM")),
    Rule("kda_chain_kernel", ("HMMA.1688.F32.TF32",)),
    *(Rule(f"kda_{name}_kernel", ()) for name in ("plan", "plan_half", "halving")),
    Rule("cluster_probe_kernel", (), SM90),
    Rule("delta_decode_kernel", ("LDG.E", "SHFL"), tuned=True),
    Rule("delta_step_kernel", ("LDG.E", "SHFL")),
    Rule("slot_faults_kernel", ("ATOMS",)),
    *(Rule(f"mark_bad_{name}_kernel", ()) for name in ("rows", "maps")),
    *(
        Rule(f"{name}_kernel", ("LDG.E", ".128"))
        for name in (
            "softmax",
            "softmax_backward",
            "norm",
            "norm_backward",
            "cross_entropy",
            "cross_entropy_in_place",
            "cross_entropy_in_place_plain",
            "cross_entropy_backward",
            "scale_gradient",
        )
    ),
    *(Rule(f"fp8_{name}_kernel", ("LDG.E.128",)) for name in ("amax", "tiles", "rows")),
    Rule("round_rows_kernel", ("LDG.E.128", "STG.E.128"), tuned=True),
    Rule("weight_sweep_kernel", ("LDG.E", "STG.E")),
    # The first rule that matches counts. The widest tile is the one that large products take.
    Rule("Float8Mainloop", ("QGMMA", "VABSDIFF4", "UTMALDG", "UTMASTG", "LDSM"), SM90),
    Rule("QuantizedTile", ("HGMMA", "UTMALDG", "UTMASTG", "LDSM"), SM90),
    Rule("FormatFloat8", ("QGMMA", "UTMALDG", "UTMASTG", "LDGSTS"), SM90, tuned=True),
    Rule("RowTileILi128ELi256E", ("HGMMA.64x256x16", "MULTICAST", "USETMAXREG"), SM90, tuned=True),
    Rule("SwapAbTile", ("HGMMA.64x144x16", "MULTICAST", "LDGSTS", "STSM"), SM90, tuned=True),
    Rule("GroupedScheduler", ("HGMMA", "UTMALDG", "UTMASTG", "LDGSTS"), SM90, tuned=True),
    Rule("gemm_sm90_kernel", ("HGMMA", "UTMALDG", "UTMASTG", "STSM"), SM90),
    Rule("gemm_sm80_kernel", ("HMMA.16816.F32.BF16", "LDSM", "LDGSTS")),
    Rule("grouped_sm80_kernel", ("HMMA.16816.F32.BF16", "LDSM", "LDGSTS")),
    Rule("group_sums_kernel", ("LDG.E",), tuned=True),
    Rule("gemm_sm120_kernel", ("HMMA.16816.F32.BF16", "LDSM", "UTMALDG"), SM120),
    Rule("gemm_gradient_pass_kernel", ("LDG.E", "STG.E"), tuned=True),
    Rule("attention_sm90_kernel", ("HGMMA", "MULTICAST", "USETMAXREG"), SM90),
    Rule("attention_row_terms_kernel", ("LDG.E", "SHFL"), tuned=True),
    Rule("attention_sinks_kernel", ()),
    Rule("attention_boundaries_kernel", ()),
    Rule("attention_backward_sm90_kernel", ("HGMMA", "UTMALDG", "USETMAXREG"), SM90, tuned=True),
    Rule("attention_sort_row_blocks_kernel", ("MATCH",), SM90),
    Rule("attention_postprocess_kernel", ("LDG.E", "STG.E.128"), SM90, tuned=True),
    *(
        Rule(f"attention_{name}_kernel", ("HMMA.16816.F32", "LDSM", "LDGSTS"))
        for name in ("sm80", "backward_sm80", "bias_gradient")
    ),
    *(
        Rule(f"attention_repair_{name}_kernel", ("HMMA.16816.F32", "LDSM", "LDGSTS"))
        for name in ("output", "large_rows", "gradients")
    ),
    *(Rule(f"mask_{name}_kernel", ("VOTE",)) for name in ("bitmaps", "lists", "schedule")),
    Rule("moe_gate_gradient_kernel", ("LDG.E", "STG.E", "SHFL"), tuned=True),
    Rule("moe_shared_slots_kernel", ()),
    Rule("gemv_kernel", ("HMMA.16816.F32", "LDG.E", "LDGSTS", "ACQBULK"), SM90),
    Rule("conv_forward_kernel", ("STG.E",), tuned=True),
    Rule("conv_backward_kernel", ("STG.E",), tuned=True),
    Rule("conv_decode_kernel", ("STG.E",), tuned=True),
    Rule("conv_pool_kernel", ("STG.E",), tuned=True),
    Rule("conv_filter_sum_kernel", ()),
    Rule("rotary_vector_kernel", ("LDG.E", "STG.E.128"), tuned=True),
    Rule("rotary_slice_kernel", ("LDG.E", "STG.E.128"), tuned=True),
    Rule("rotary_scalar_kernel", ()),
    Rule("qk_rotary_kernel", ("LDG.E", "STG.E.128", "SHFL")),
    Rule("quantized_rms_kernel", ("LDG.E", ".128")),
    *(Rule(f"{name}_kernel", ("MUFU.TANH",)) for name in ("gate", "gate_backward")),
    *(Rule(f"residual_{name}_kernel", ("MUFU.EX2", "SHFL")) for name in ("mix", "gradients")),
    Rule("hyper_read_sm90_kernel", ("HMMA.16816.F32.BF16", "STAS.128"), SM90, tuned=True),
    *(
        Rule(f"hyper_{name}_kernel", ("LDG.E", "FFMA"))
        for name in ("sums", "finish", "factors", "gradients", "write", "write_backward")
    ),
    Rule("gather_rows_kernel", ("LDG.E", "STG.E.EF"), tuned=True),
    Rule("sum_rows_kernel", ("LDG.E", "SHFL"), tuned=True),
    Rule("combine_backward_kernel", ("LDG.E", "SHFL"), tuned=True),
    Rule("slot_count_kernel", ("ATOMS",), tuned=True),
    Rule("slot_sort_kernel", ("ATOMS", "VOTE"), tuned=True),
    Rule("group_starts_kernel", ()),
    Rule("norm_weight_sum_kernel", ()),
    Rule("linear_loss_rows_kernel", ("MUFU.EX2",), tuned=True),
    Rule("linear_loss_rewrite_kernel", ("LDG.E", "STG.E.128"), tuned=True),
    Rule("linear_loss_scale_kernel", ("LDG.E", "STG.E.128"), tuned=True),
    *(
        Rule(f"linear_loss_{name}_kernel", ())
        for name in ("totals", "reduce", "factors", "rescore")
    ),
    Rule("top_k_short_kernel", ("REDUX",), tuned=True),
    Rule("top_k_long_kernel", ("REDUX", "ATOMS")),
    Rule("top_k_finish_kernel", ()),
    Rule("top_k_backward_kernel", ("STG.E.128",)),
    Rule("route_kernel", ("REDUX", "MUFU.EX2"), tuned=True),
    *(
        Rule(f"route_{name}_kernel", ("MUFU.EX2",))
        for name in ("backward", "by_table", "general_backward")
    ),
    Rule("paged_attention_kernel", ("HMMA.16816.F32", "LDSM", "LDGSTS")),
    Rule("paged_short_kernel", ("HMMA.16816.F32", "LDGSTS", "UCGABAR_WAIT"), SM90, tuned=True),
    Rule("4LoadE0", ("HGMMA", "MULTICAST", "USETMAXREG"), SM90, tuned=True),  # MLA, by TMA
    Rule("mla_sm90_kernel", ("HGMMA", "LDGSTS", "USETMAXREG"), SM90, tuned=True),
    Rule("paged_sm90_kernel", ("HGMMA", "LDGSTS", "USETMAXREG"), SM90, tuned=True),
    Rule("combine_splits_kernel", ("LDG.E.128",), tuned=True),
    Rule("merge_attention_kernel", ("STG.E.128",), tuned=True),
    Rule("append_to_cache_kernel", ("LDG.E",), tuned=True),
    Rule("loss_sum_kernel", ()),
    Rule("loss_total_kernel", ()),
    Rule("cache_sweep_kernel", ("LDG.E.128",)),
)


def disassemble(library: Path) -> str:
    program = cuobjdump()
    # It looks for nvdisasm on the path.
    environment = os.environ | {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [program, "--dump-sass", str(library)]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def kernels(listing: str) -> dict[str, dict[str, str]]:
    """For each architecture, each kernel's code. Code for a whole family keeps its "f"."""
    found: dict[str, dict[str, str]] = {}
    sections = re.split(r"arch = sm_(\d+f?)", listing)
    for arch, section in zip(sections[1::2], sections[2::2], strict=True):
        parts = re.split(r"Function : (\S+)", section)
        found.setdefault(arch, {}).update(zip(parts[1::2], parts[2::2], strict=True))
    return found


def faults_in(code: str, rule: Rule) -> list[str]:
    faults = [f"has no {name}" for name in rule.instructions if name not in code]
    if rule.tuned and re.search(r"\b(STL|LDL)\b", code):
        faults.append("spills registers")
    # This is what ptxas reports, as mere information, under C7510 and its neighbours:
    # each product then ends a group of its own, which is waited for at once.
    products = re.findall(r"[HQ]GMMA.*", code)
    waits = code.count("WARPGROUP.DEPBAR.LE gsb0, 0x0")
    if products and all("gsb0" in product for product in products) and waits >= len(products):
        faults.append("has serialised wgmma")
    return faults


def faults(listing: str, archs: list[str]) -> list[str]:
    found = kernels(listing)
    result = []
    for arch in archs:
        generation = int(arch) // 10
        present = found.get(f"{generation}0f", {}) | found.get(arch, {})
        for rule in RULES:
            if generation in rule.generations and not any(rule.kernel in name for name in present):
                result.append(f"sm_{arch}: {rule.kernel} is missing")
        for name, code in present.items():
            matching = next((rule for rule in RULES if rule.kernel in name), None)
            problems = (
                faults_in(code, matching) if matching else ["has no rule in check_kernels.py"]
            )
            result += [f"sm_{arch}: {name} {problem}" for problem in problems]
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a CMake build folder")
    tree = parser.parse_args().tree
    archs = (tree / "architectures.txt").read_text().split()
    found = faults(disassemble(tree / "libmerganser.so"), archs) if archs else []
    print(*found, f"Machine code for [{', '.join(archs)}]: {len(found)} faults", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
