"""Measures time and memory at a usual size and at ten times that: nodes, tensors, rows, images."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import save_file

RANDOM = np.random.default_rng(0)
ROUNDS = 3


def graph(folder: Path, nodes: int, is_wide: bool) -> None:
    """Residual layers: one after another, or side by side and then summed."""
    layers, steps, weights = nodes // 2, [], []
    for at in range(layers):
        weight = RANDOM.standard_normal((32, 32), np.float32) / 1000
        weights.append(numpy_helper.from_array(weight, f"w{at}"))
        source = "x" if is_wide or at == 0 else f"y{at - 1}"
        steps.append(helper.make_node("MatMul", [source, f"w{at}"], [f"p{at}"]))
        steps.append(helper.make_node("Add", [source, f"p{at}"], [f"y{at}"]))
    ends = range(0 if is_wide else layers - 1, layers)
    steps.append(helper.make_node("Sum", [f"y{at}" for at in ends], ["y"]))
    x, y = (helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, ["N", 32]) for it in "xy")
    model = helper.make_model(helper.make_graph(steps, "g", [x], [y], weights))
    model.opset_import[0].version = 18
    onnx.save(model, folder / "m.onnx")
    samples = RANDOM.standard_normal((8, 32), np.float32)
    np.save(folder / "x.npy", samples)
    np.savez(folder / "d.npz", x=samples, target=samples)


def tensors(folder: Path, count: int) -> None:
    weights = RANDOM.standard_normal((count, 32, 32), np.float32)
    save_file(
        {f"layers.{at}.weight": it for at, it in enumerate(weights)}, folder / "m.safetensors"
    )


def rows(folder: Path, count: int) -> None:
    numbers = RANDOM.standard_normal((count, 10))
    table = np.column_stack([numbers, numbers[:, 0] > 0])
    np.savetxt(folder / "t.csv", table, "%.4g", ",", header=",".join("abcdefghijy"), comments="")


def images(folder: Path, count: int) -> None:
    for at in range(count):
        (folder / f"photos/{at % 4}").mkdir(parents=True, exist_ok=True)
        pixels = RANDOM.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"photos/{at % 4}/{at}.jpg")


OF_GRAPHS = [
    "inspect m.onnx --graph",
    "infer m.onnx --input x.npy",
    "train m.onnx --dataset d.npz --epochs 1 --validation 0 -fo out",
    "quantize m.onnx -fo out",
]
JOBS: list[tuple[str, int, Callable[[Path, int], None], list[str]]] = [
    ("nodes, deep", 2000, lambda folder, size: graph(folder, size, False), OF_GRAPHS),
    ("nodes, wide", 2000, lambda folder, size: graph(folder, size, True), OF_GRAPHS),
    (
        "tensors",
        2000,
        tensors,
        [
            "inspect m.safetensors --stats",
            "convert m.safetensors m.hrry -f",
            "quantize m.hrry -fo out",
        ],
    ),
    ("rows", 100_000, rows, ["train --dataset t.csv --epochs 1 -fo m", "infer m t.csv -fo a.csv"]),
    ("images", 2000, images, ["train mlp --dataset photos --epochs 1 -fo m", "infer m photos"]),
]


def measure(shrew: Path, folder: Path, arguments: str) -> tuple[float, float]:
    """Seconds, and the peak in MB."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "-f", "%M", "-o", "peak", str(shrew), *arguments.split()]
    ran = subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert ran.returncode == 0, ran.stderr.decode()
    return time.perf_counter() - start, int((folder / "peak").read_text()) * 1.024 / 1000


def main() -> None:
    shrew = Path(sys.argv[1]).absolute()
    print("| usual size | command | time, s | ratio | peak, MB | ratio |")
    print("| --- " * 6 + "|")
    for what, size, make, commands in JOBS:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            make(Path(small), size)
            make(Path(large), 10 * size)
            for command in commands:
                runs = [
                    [measure(shrew, Path(it), command) for _ in range(ROUNDS)]
                    for it in (small, large)
                ]
                (t, m), (t10, m10) = (map(statistics.median, zip(*it, strict=True)) for it in runs)
                figures = (
                    f"{t:.2f} / {t10:.2f} | {t10 / t:.1f} | {m:.0f} / {m10:.0f} | {m10 / m:.1f}"
                )
                print(f"| {size:,} {what} | `{command.split()[0]}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
