"""Run the benchmarks, each in a process of its own, and write a table, JSON and a chart to benchmarks/out/.

python benchmarks/run.py [NAME ...], where each name is that of a file bench_NAME.py
"""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

from harness import OUT, Result, Target, load_extensions

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))


def measure(name):
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if name not in ("no_compiler", "serving", "start"):
        load_extensions()
    results = [dataclasses.asdict(result) for result in importlib.import_module(f"bench_{name}").run()]
    (OUT / f"{name}.json").write_text(json.dumps(results))


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tables(results):
    lines = ["| Work | Unit | aotmod | Others |", "|---|---|--:|---|"]
    for result in results:
        others = "; ".join(f"{name} {number(value)}" for name, value in result.values.items() if name != "aotmod")
        ours = number(result.values["aotmod"]) if "aotmod" in result.values else ""
        lines.append(f"| {result.title} | {result.unit} | {ours} | {others} |")
    lines += ["", "| Work | Measure | Result | Target | |", "|---|---|--:|--:|---|"]
    for result in results:
        for target in result.targets:
            bound = f"{'≥' if target.at_least else '≤'} {target.bound}"
            verdict = "met" if target.met else "MISSED"
            lines.append(f"| {result.title} | {target.text} | {number(target.value)} | {bound} | {verdict} |")
    return "\n".join(lines) + "\n"


def chart(results, path):
    from matplotlib.figure import Figure

    races, growth, models = ([r for r in results if r.group == group] for group in ("peers", "growth", "models"))
    figure = Figure(figsize=(11, 14), layout="constrained")
    mosaic = [[0, 1, "growth"], [2, 3, "growth"], ["models"] * 3, ["ordinary"] * 3]
    axes = figure.subplot_mosaic(mosaic, width_ratios=[1, 1, 1.3], height_ratios=[1, 1, 1.3, 1.3])
    for index, result in enumerate(races):
        names = sorted(result.values, key=result.values.get, reverse=True)
        values = [result.values[name] for name in names]
        bars = axes[index].barh(names, values, color=["tab:orange" if name == "aotmod" else "silver" for name in names])
        axes[index].bar_label(bars, map(number, values), padding=2, fontsize=9)
        axes[index].set(xlim=(0, values[0] * 1.3), xticks=[], xlabel="µs a call")
        axes[index].set_title(result.title, fontsize=10, loc="right")
    sizes = [result.title.split()[2].rstrip(",") for result in growth]
    for name, colour in (("aotmod", "tab:orange"), ("torch.compile", "tab:blue"), ("ONNX Runtime", "tab:gray")):
        axes["growth"].plot(sizes, [r.values["eager"] / r.values[name] for r in growth], "o-", label=name, color=colour)
    axes["growth"].axhline(1, color="black", linewidth=0.5)
    axes["growth"].set(ylabel="times as fast as eager", xlabel="batch x length x width")
    axes["growth"].set_title("The gain fades as a Block grows", fontsize=10)
    axes["growth"].tick_params(axis="x", labelrotation=30)
    axes["growth"].legend()
    for name, colour, shift in (
        ("aotmod", "tab:orange", -0.2),
        ("ONNX Runtime", "silver", 0.2),
        ("llama.cpp", "tab:blue", 0.2),
    ):
        ratios = {i + shift: r.values["eager"] / r.values[name] for i, r in enumerate(models) if name in r.values}
        bars = axes["models"].bar(list(ratios), list(ratios.values()), 0.4, color=colour, label=name)
        axes["models"].bar_label(bars, fmt="%.2f")
    axes["models"].set_xticks(range(len(models)), [r.title.replace(", ", "\n") for r in models], fontsize=8)
    axes["models"].axhline(1, color="black", linewidth=0.5)
    axes["models"].set(ylabel="times as fast as eager")
    axes["models"].set_title("Whole models, and long attention", fontsize=10)
    axes["models"].legend()
    ordinary = [r for r in results if r.group == "ordinary"]
    labels = [textwrap.fill(r.title, 9, break_long_words=False) for r in ordinary]
    axes["ordinary"].bar_label(
        axes["ordinary"].bar(labels, [r.targets[0].value for r in ordinary], color="tab:orange"), fmt="%.2f"
    )
    axes["ordinary"].tick_params(axis="x", labelsize=7, labelrotation=30)
    axes["ordinary"].axhline(1, color="black", linewidth=0.5)
    axes["ordinary"].set(ylabel="times as fast as the fastest peer")
    axes["ordinary"].set_title(
        "Ordinary models, against eager and ONNX Runtime, OpenVINO or torch.compile", fontsize=10
    )
    for panel in axes.values():
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only these; the report keeps the last results of the others")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    if options.measure:
        return measure(options.measure)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(unknown)}. There are: {', '.join(NAMES)}")
    names = options.names or NAMES
    for index, name in enumerate(names, 1):
        print(f"[{index}/{len(names)}] {name}", file=sys.stderr, flush=True)
        subprocess.run(
            [sys.executable, __file__, "--measure", name], check=True, env={**os.environ, "AOTMOD_NO_CACHE": "1"}
        )
    data = [
        entry
        for name in NAMES
        if (OUT / f"{name}.json").exists()
        for entry in json.loads((OUT / f"{name}.json").read_text())
    ]
    results = [Result(**{**entry, "targets": [Target(**target) for target in entry["targets"]]}) for entry in data]
    (OUT / "results.json").write_text(json.dumps(data, indent=1))
    (OUT / "results.md").write_text(tables(results))
    if any(result.group for result in results):
        chart(results, OUT / "chart.png")
    print(tables(results))


if __name__ == "__main__":
    main()
