"""Under Open MPI, several ranks learn what one process does."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

IMAGES = """@graph Net(x: Tensor<[{batch}, 2, 6, 6], f32>) {{
    param a: Tensor<[4, 2, 3, 3], f32> {{ init: "xavier_uniform"; }};
    param b: Tensor<[4, 4, 3, 3], f32> {{ init: "xavier_uniform"; }};
    param c: Tensor<[16, 64], f32> {{ init: "xavier_uniform"; }};
    param d: Tensor<[3, 16], f32> {{ init: "xavier_uniform"; }};
    node first {{ op: relu({norm}(conv2d(x, a))); }};
    node second {{ op: first + tanh({norm}(conv2d(first, b, padding: 1))); }};
    output linear(dropout(gelu(linear(flatten(second), c)), p: 0.2), d);
}}"""
# The norm's sum and a step after the exchange both read what tanh gives.
NORM_AFTER_TANH = """@graph Net(x: Tensor<[N, 1, 28, 28], f32>) {
    param a: Tensor<[8, 1, 5, 5], f32> { init: "xavier_uniform"; };
    param b: Tensor<[3, 8], f32> { init: "xavier_uniform"; };
    output linear(flatten(avgpool2d(batch_norm(tanh(conv2d(x, a))), kernel: 24)), b);
}"""
# Its table is read by the first stage and the last.
TEXT = """@graph Net(x: Tensor<[N, T], i64>) {
    param table: Tensor<[128, 8], f32> { init: "normal(0, 0.3)"; };
    node blocks { op: repeat(2) { transformer_block(embedding(x, table), n_heads: 2) }; };
    output linear(lstm(blocks, hidden: 8), table);
}"""
# 37 samples leave a last batch of one, which is too few for the ranks.
SGD = "--epochs 2 --batch-size 12 --optimizer sgd --lr 0.1 --momentum 0.9 --validation 0.07"
SMALL = SGD.replace("--batch-size 12", "--batch-size 4")
CASES = {
    "plain": f"plain.sw --dataset d.npz {SGD}",
    "batch norm": f"norm.sw --dataset d.npz {SGD}",
    "a norm after a function": f"after.sw --dataset e.npz {SGD}",
    "a fixed batch": f"fixed.sw --dataset d.npz {SGD}",
    "all the rest": f"plain.sw --dataset d.npz {SGD} --accumulate 2 --clip 0.5 --ema 0.5",
    "f16": f"plain.sw --dataset d.npz {SGD} --precision f16",
    "text": f"text.sw --dataset t.txt --context 5 {SGD}",
    "tied, in parts": f"text.sw --dataset t.txt --context 5 {SMALL} --accumulate 2",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    np.savez("d.npz", x=random.standard_normal((40, 2, 6, 6), "f4"), target=np.arange(40) % 3)
    Path("plain.sw").write_text(IMAGES.format(batch="N", norm=""))
    Path("norm.sw").write_text(IMAGES.format(batch="N", norm="batch_norm"))
    Path("after.sw").write_text(NORM_AFTER_TANH)
    np.savez("e.npz", x=random.standard_normal((40, 1, 28, 28), "f4"), target=np.arange(40) % 3)
    Path("fixed.sw").write_text(IMAGES.format(batch=1, norm="").replace("0.2", "0"))
    Path("text.sw").write_text(TEXT)
    Path("t.txt").write_text("the cat sat on the mat. " * 7)


def command(shrew, ranks, arguments):
    launcher = f"mpirun --allow-run-as-root --oversubscribe -n {ranks}".split() * (ranks > 1)
    return [*launcher, shrew, "train", "--device", "cpu", *arguments.split()]


def train(shrew, ranks, arguments):
    printed = subprocess.check_output(command(shrew, ranks, f"{arguments} --json"), timeout=120)
    return json.loads(printed)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("case", "mode"),
    [(it, "") for it in CASES] + [(it, "--pipeline") for it in CASES if "norm" not in it],
)
def test_the_ranks_reach_the_weights_of_one_process(shrew, ranks, case, mode):
    one = train(shrew, 1, f"{CASES[case]} -o one")
    many = train(shrew, ranks, f"{CASES[case]} {mode} -o many")
    tolerance = 5e-3 if case == "f16" else 2e-5
    assert many["ranks"] == ranks and many["metrics"]["samples"] == one["metrics"]["samples"]
    for part in (lambda it: it["metrics"], lambda it: it["epochs"][1]):
        assert part(many)["loss"] == pytest.approx(part(one)["loss"], rel=tolerance)
    for name, expected in load_file("one").items():
        np.testing.assert_allclose(load_file("many")[name], expected, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("mode", ["", "--pipeline"])
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_end_of_one_rank_ends_the_job_which_then_resumes(shrew, mode, ending):
    flags = f"norm.sw --dataset d.npz --batch-size 4 {mode}"
    again = f"{flags} --checkpoint c --resume c --log log -o parts"
    job = subprocess.Popen(
        command(shrew, 2, f"{again} --epochs 1000000 -q"), stdout=subprocess.DEVNULL
    )
    try:
        while not Path("log").exists():
            assert job.poll() is None
            time.sleep(0.01)
        ranks = subprocess.check_output(["pgrep", "-P", str(job.pid)], text=True).split()
        os.kill(int(ranks[-1]), ending)
        assert job.wait(60) != 0 and not Path("parts").exists()
    finally:
        job.terminate()
    epochs = len(Path("log").read_text().splitlines()) + 3
    train(shrew, 2, f"{again} --epochs {epochs}")
    train(shrew, 2, f"{flags} --epochs {epochs} -o whole")
    assert Path("parts").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize(
    ("ranks", "arguments", "cause"),
    [
        (2, "plain.sw --dataset missing.csv", "no such file"),
        (2, "plain.sw --dataset d.npz -o t.txt", "--force"),
        (5, "plain.sw --dataset d.npz --pipeline", "too few layers"),
    ],
)
def test_an_error_is_reported_once(shrew, ranks, arguments, cause):
    ran = subprocess.run(
        command(shrew, ranks, arguments), capture_output=True, text=True, timeout=60
    )
    assert ran.returncode == 1 and ran.stderr.count(cause) == 1, ran.stderr
