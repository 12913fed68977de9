"""The `merganser` command."""

import argparse
import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from merganser import __version__, install_prefix
from merganser._console import PlainConsole, printable


def _demo(_: argparse.Namespace) -> int:
    return subprocess.run([install_prefix() / "bin" / "merganser-demo"], check=False).returncode


def _info(options: argparse.Namespace) -> int:
    if options.prefix:
        print(install_prefix())
        return 0
    if options.verify:
        from merganser import _provenance

        return _provenance.verify(install_prefix())
    from merganser import _native

    console = PlainConsole()
    build = _native.build()
    gpus = ", ".join(f"sm_{arch}" for arch in build["architectures"].split(","))
    targets = f"CUDA {build['cuda']} for {gpus}" if build["cuda"] else "CPU only"
    console.print(f"Merganser {build['version']}: {build['compiler']}, {targets}", soft_wrap=True)
    console.print(f"Installed in {install_prefix()}", soft_wrap=True)

    devices = _native.devices()
    for gpu in devices[1:]:
        capability = f"compute capability {gpu.capability / 10}"
        console.print(
            f"{gpu.device}: {gpu.name}, {capability}, {gpu.multiprocessors} multiprocessors",
            soft_wrap=True,
        )
    if problem := _native.driver_problem():
        console.print(f"No GPU can be used, for {problem}", soft_wrap=True)
    elif len(devices) == 1:
        console.print("No GPU found" if build["cuda"] else "This build cannot use a GPU")

    table = Table("Operator", "Variant", "Runs on", "What it is")
    for operator, variants in _native.VARIANTS.items():
        for name, summary in variants.items():
            key = f"{operator}.{name}"
            usable = ", ".join(d.device for d in devices if key not in d.refusals)
            why_not = devices[-1].refusals.get(key)
            label = f"{name} (opt-in)" if key in _native.OPT_IN else name
            table.add_row(operator, label, usable or f"nothing here: {why_not}", summary)
    console.print(table)
    return 0


def _bench(options: argparse.Namespace) -> int:
    if options.compare or options.show:
        from merganser.bench import report

        if options.json or (options.compare and options.plot):
            flag = "--json" if options.json else "--plot"
            raise ValueError(f"{flag} does not go with --{'show' if options.show else 'compare'}")
        return report.compare(options) if options.compare else report.show_saved(options)
    _need_torch("bench")
    from merganser.bench import command

    return command.run(options)


def _need_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ValueError(f"{command} needs PyTorch: pip install torch")


def _tune(options: argparse.Namespace) -> int:
    _need_torch("tune")
    from merganser.tuning import command

    return command.run(options)


def _selftest(options: argparse.Namespace) -> int:
    _need_torch("selftest")
    from merganser.selftest import command

    return command.run(options)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _percent(text: str) -> float:
    if not text.removesuffix("%").replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"expected a percentage such as 2.5, got {text!r}")
    return float(text.removesuffix("%"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="merganser", description="Precompiled CUDA kernels for language models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    demo = commands.add_parser("demo", help="run, check and time KDA on the best device")
    demo.set_defaults(handler=_demo)

    info = commands.add_parser("info", help="show the build, the devices and the variants")
    info.add_argument(
        "--prefix", action="store_true", help="print only the path for CMAKE_PREFIX_PATH"
    )
    info.add_argument(
        "--verify", action="store_true", help="check the installed files against PROVENANCE.json"
    )
    info.set_defaults(handler=_info)

    bench = commands.add_parser("bench", help="time named cases beside the installed peers")
    bench.add_argument(
        "cases",
        nargs="*",
        metavar="case",
        help="a name such as kda_fwd/T4096_H16, or a prefix or wildcard over the standard cases",
    )
    instead = bench.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="list the standard cases and stop")
    instead.add_argument("--show", type=Path, metavar="FILE", help="show saved results")
    instead.add_argument(
        "--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="compare two saved results"
    )
    bench.add_argument(
        "--threshold",
        type=_percent,
        default=5.0,
        metavar="PERCENT",
        help="--compare fails if a case has slowed by more than this (default: 5)",
    )
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    bench.add_argument("--implementation", help="the variant to time (default: the chosen one)")
    bench.add_argument(
        "--no-peers", action="store_true", help="skip peers, which may tune for minutes"
    )
    bench.add_argument("--rounds", type=_positive, help="default: 7 to 200, by the time they take")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart: .svg, .png or .pdf")
    bench.set_defaults(handler=_bench)

    tune = commands.add_parser("tune", help="find the fastest way to run named cases")
    tune.add_argument("cases", nargs="+", metavar="case", help="as for bench")
    tune.add_argument("--device", help="as for bench")
    tune.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the tuning file to write or add to"
    )
    tune.add_argument(
        "--least-gain",
        type=_percent,
        default=0.0,
        metavar="PERCENT",
        help="write only entries that beat the heuristics by this much",
    )
    tune.set_defaults(handler=_tune)

    selftest = commands.add_parser("selftest", help="check every variant that can run here")
    selftest.add_argument("operators", nargs="*", metavar="operator", help="a name or a wildcard")
    selftest.add_argument("--device", help="as for bench")
    selftest.add_argument(
        "--enable",
        type=Path,
        metavar="FILE",
        help="a tuning file to write or add to, which enables the opt-in variants that pass",
    )
    selftest.set_defaults(handler=_selftest)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.handler(options))
    except (ValueError, NotImplementedError, OSError) as error:
        print(printable(f"merganser: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("merganser: interrupted", file=sys.stderr)
        return 130
