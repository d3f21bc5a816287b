"""The CUDA back end's own code and kernels, on the stand-in; and those kernels in the real NVRTC.

The tests run in order: the last compiles whatever the others have used.
"""

import ctypes
import gzip
import json
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import repositories
from safetensors.numpy import load_file

PROJECT = Path(__file__).parents[2]
TRAIN = "--dataset mnist --data-dir . -f"
OPERATIONS = "add,dot,relu,leaky_relu,elu,clip,sigmoid,tanh,swish,gelu,softmax,log_softmax,conv2d"
OPERATIONS += ",matmul,eigen,sum,max,min"


def write_digits(training, test=20):
    for path in (PROJECT / "assets/mnist").glob("*.gz"):
        whole, count = (
            gzip.decompress(path.read_bytes()),
            training if "train" in path.name else test,
        )
        header, size = (16, 784) if "images" in path.name else (8, 1)
        body = whole[8 : header + count * size]
        Path(path.stem).write_bytes(whole[:4] + struct.pack(">I", count) + body)


def write_model(text, opset=18):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {text}'), "m.onnx"
    )


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_the_cases_of_the_cpu_kernels_hold(gpu):
    command = ["cargo", "test", "--locked", "--lib", "runtime::tests"]
    environment = gpu.environment(SHREW_TEST_DEVICE="cuda")
    ran = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert len(list(gpu.sources.iterdir())) > 300


@pytest.mark.parametrize(
    "settings", [{}, {"STAND_IN_ARCHITECTURE": 75, "STAND_IN_RELU_LOSES_NAN": 1}]
)
def test_the_check_holds(gpu, settings):
    report = gpu.json("bench --check --device cuda", **settings)
    assert report["holds"] and report["device"] == "cuda:0" and len(report["results"]) > 50


@pytest.mark.parametrize(
    ("network", "flags"), [("mlp", "--clip 1 --accumulate 2 --ema 0.5"), ("cnn", ""), ("", "")]
)
def test_training_takes_the_same_steps_as_on_the_cpu(gpu, network, flags):
    write_digits(21)
    command = f"train {network} {TRAIN} {flags} --epochs 1 --batch-size 6 --optimizer sgd --lr 0.02"
    on_gpu, on_cpu = gpu.json(f"{command} -o gpu"), gpu.json(f"{command} -o cpu --device cpu")
    assert (on_gpu["device"], on_cpu["device"]) == ("cuda:0", "cpu")
    assert on_gpu["epochs"][0]["loss"] == pytest.approx(on_cpu["epochs"][0]["loss"], rel=1e-4)
    assert_same_weights("gpu", "cpu")


def assert_same_weights(one, other, tolerance=1e-3):
    for name, expected in load_file(other).items():
        assert gap(load_file(one)[name], expected) < tolerance, name


def write_table():
    x = np.random.default_rng(0).standard_normal((23, 3))
    np.savetxt("t.csv", np.c_[x, x[:, 0] * x[:, 1]], delimiter=",", header="a,b,c,y", comments="")


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset t.csv --loss smooth-l1 --ema 0.5",
        "--dataset t.csv --precision bf16",
        "--dataset t.csv --precision f16",
        "lstm --dataset t.txt --context 4",
    ],
)
def test_tables_texts_and_halves_train_as_on_the_cpu(gpu, flags):
    write_table()
    Path("t.txt").write_text("the cat sat on the mat, and the rat ran at the cat\n")
    command = f"train {flags} --epochs 1 --batch-size 6 --optimizer sgd --lr 0.1 --threads 1"
    gpu.run(f"{command} -o gpu")
    # The CPU's own bf16 leaves small products in f32.
    gpu.run(f"{command} -o cpu --device cpu", SHREW_ISA="avx2")
    assert_same_weights("gpu", "cpu", 1e-2 if "precision" in flags else 1e-3)


@pytest.mark.parametrize(
    ("flags", "libraries"), [("", ("nccl",)), ("", ()), ("--pipeline --micro-batches 2", ())]
)
def test_two_gpus_reach_the_weights_of_one_cpu(gpu, flags, libraries):
    write_table()
    norm = "" if flags else "batch_norm"
    Path("n.sw").write_text(f"""@graph Net(x: Tensor<[N, 3], f32>) {{
        param a: Tensor<[8, 3], f32> {{ init: "xavier_uniform"; }};
        param b: Tensor<[1, 8], f32> {{ init: "xavier_uniform"; }};
        output linear(dropout(tanh({norm}(linear(x, a))), p: 0.2), b);
    }}""")
    command = "train n.sw --dataset t.csv --epochs 2 --batch-size 7 --optimizer sgd --lr 0.1"
    all_libraries = ("nvrtc", "cublas", "cublasLt", *libraries)
    report = gpu.json(f"{command} {flags} -o gpu", ranks=2, libraries=all_libraries)
    passes_through_host = any("NCCL cannot be found" in it for it in report["warnings"])
    assert report["device"] == "cuda:0" and passes_through_host == (not flags and not libraries)
    gpu.run(f"{command} -o cpu --device cpu")
    assert_same_weights("gpu", "cpu")


def test_a_step_is_one_graph_with_no_wait_and_no_images_to_send(gpu):
    counts = []
    write_digits(80, test=1)
    for batch in (8, 2):
        gpu.run(f"train mlp {TRAIN} --batch-size {batch} --epochs 1 -o m", STAND_IN_COUNTS="counts")
        counts.append(json.loads(Path("counts").read_text()))
    few, many = counts
    assert many["graphs"] - few["graphs"] >= 30 and many["launches"] <= few["launches"]
    assert many["waits"] <= few["waits"]
    gpu.run(f"train mlp {TRAIN} --batch-size 8 --epochs 3 -o m", STAND_IN_COUNTS="counts")
    assert json.loads(Path("counts").read_text())["written"] - few["written"] < 80 * 784 / 4


@pytest.mark.parametrize("flags", ["--int4", "--int8", "--scheme nf4"])
def test_a_model_is_quantized_and_run(gpu, flags):
    write_digits(24)
    model = PROJECT / "tests/fixtures/version-1-digits.safetensors"
    ran = gpu.run(f"quantize {model} {flags} --data-dir . --budget 0 -o q")
    assert "Running on cuda:0: Stand-in" in ran.stderr
    command = "infer q --dataset mnist --data-dir ."
    on_gpu, on_cpu = gpu.json(command)["metrics"], gpu.json(f"{command} --device cpu")["metrics"]
    assert on_gpu["accuracy"] == on_cpu["accuracy"] >= 0.9
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], abs=1e-3)


def test_a_language_model_writes_from_its_cache_as_on_the_cpu(gpu):
    for case in ("llama", "mistral"):
        repositories.write(repositories.cases()[case], Path(case))
    gpu.run("quantize --int4 llama --no-calibration --device cpu -o small.gguf")
    for model in ("llama", "mistral", "small.gguf"):
        command = f"infer {model} --raw --prompt worms --temperature 0 --max-tokens 9"
        on_gpu, on_cpu = gpu.json(command), gpu.json(f"{command} --device cpu")
        assert on_gpu["device"] == "cuda:0" and on_gpu["tokens"] == on_cpu["tokens"]


def test_profile_bench_and_inspect_use_it(gpu):
    report = gpu.json("profile mlp --runs 3", STAND_IN_MEGABYTES=96)
    assert report["device"] == "cuda:0" and all(it["ms"] > 0 for it in report["ops"])
    for device in ("cuda", "cpu"):
        command = f"bench --op {OPERATIONS} --size 12 --runs 2 --device {device}"
        results = gpu.json(command, STAND_IN_MEGABYTES=96)["results"]
        assert [it["name"] for it in results] == OPERATIONS.split(",")
    np.save("w.npy", weights := np.random.default_rng(0).random((9, 14), "f4"))
    gpu.run("inspect w.npy --spectrum arr_0 -o s.npz")
    np.testing.assert_allclose(np.load("s.npz")["s"], np.linalg.svd(weights)[1], rtol=1e-5)


def test_the_listed_kernels_are_those_that_run_and_halves_keep_tiled_attention(gpu):
    text = """(float16[1, 2, 9, 8] x, float16[8, 8] w) => (float16[1, 2, 9, 8] y) {
        q = MatMul(x, w)  y = Attention(q, x, x) }"""
    write_model(text, opset=23)
    gpu.run("bench m.onnx --engine native --runs 1", SHREW_CACHE="cache", STAND_IN_SOURCES=".")
    used = {it.stem for it in Path().glob("*.cu") if not it.stem.startswith("empty")}
    assert set(gpu.json("inspect --kernels m.onnx")["kernels"]) == used
    assert any(it.startswith("attention") for it in used)


def test_a_bad_index_is_named(gpu):
    write_model("(float[4, 3] t, int64[2] i) => (float[2, 3] y) { y = Gather(t, i) }")
    np.savez("x.npz", t=np.zeros((4, 3), "f4"), i=np.array([1, 9]))
    ran = gpu.run("infer m.onnx --input x.npz --engine native", 1)
    assert "index 9 is outside a table of 4 rows" in ran.stderr


def test_lack_of_memory_says_how_much_and_a_batch_that_fits(gpu):
    write_digits(4000)
    ran = gpu.run(f"train cnn {TRAIN} --batch-size 4000 -o m", 1, STAND_IN_MEGABYTES=200)
    assert re.search(r"needs [\d.]+ MB more at least, and has [\d.]+ MB free", ran.stderr)
    assert int(re.search(r"--batch-size (\d+)", ran.stderr)[1]) <= 2000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"libraries": []}, "pip install 'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*'"),
        (
            {"libraries": ["nvrtc"], "major": 12, "STAND_IN_DRIVER": 12},
            "pip install nvidia-cublas-cu12",
        ),
        ({"STAND_IN_DRIVER": 12}, "pip install nvidia-cuda-nvrtc-cu12"),
        ({"STAND_IN_ARCHITECTURE": 70}, "pip install nvidia-cuda-nvrtc-cu12"),
        ({"SHREW_CACHE": "empty"}, "cannot compile empty"),
        ({"STAND_IN_DRIVER": 11}, "update it"),
        ({"STAND_IN_ARCHITECTURE": 120}, "cannot compile for the Stand-in (sm_120)"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(gpu, settings, cause):
    settings = settings | {"PATH": "/nowhere/bin", "HOME": "/nowhere"}
    assert cause in gpu.json("inspect --devices", **settings)["devices"][1]["problem"]
    assert cause in gpu.run("bench mlp --runs 1 --device cuda", 1, **settings).stderr
    report = gpu.json("bench mlp --runs 1", **settings)
    assert report["device"] == "cpu" and cause in report["warnings"][0]


def test_kernels_are_cached_and_a_damaged_cache_is_mended(gpu, tmp_path):
    command, cache = "bench mlp --runs 1 --device cuda", {"SHREW_CACHE": tmp_path}
    gpu.run(command, **cache)
    no_compiler = {"PATH": "/nowhere/bin"}
    gpu.run(command, **cache, **no_compiler)
    kept = next((tmp_path / "kernels").iterdir())
    kept.write_bytes(kept.read_bytes()[:999])
    assert (
        "cannot compile" in gpu.run(f"{command} --engine native", 1, **cache, **no_compiler).stderr
    )
    gpu.run(command, **cache)


def test_nvrtc_is_found_in_a_pip_package_and_the_check_can_fail(gpu):
    """The stand-in takes real cubins, but does not run them."""
    settings = {"libraries": ["cublas", "cublasLt"], "VIRTUAL_ENV": sys.prefix, "SHREW_CACHE": "."}
    older = gpu.json("inspect --devices", major=12, STAND_IN_DRIVER=12, **settings)
    assert "NVRTC 12.0" in older["devices"][1]["libraries"]
    ran = gpu.run("bench --check --device cuda", 3, **settings)
    assert "NVRTC 13.0" in ran.stdout and "MISMATCH" in ran.stdout and "compile" not in ran.stdout


FAULTS = {
    "out of bounds": ("y[threadIdx.x] = 1;", 256),
    "misaligned": ("*(double*)(y + 1) = 1;", 32),
    "outside an array": ("__shared__ float s[8]; s[threadIdx.x] = 1; *y = s[3];", 32),
    "never come": ("if (threadIdx.x) __syncthreads();", 32),
    "refused": ("", 2048),
}
LAUNCH = """
import ctypes as c, sys
it = c.CDLL("libcuda.so.1")
program, module, function, stream, y, context = (c.c_void_p() for _ in range(6))
it.cuDevicePrimaryCtxRetain(c.byref(context), 7), it.cuCtxSetCurrent(context)
it.nvrtcCreateProgram(c.byref(program), sys.argv[1].encode(), None, 0, None, None)
assert it.nvrtcCompileProgram(program, 1, (c.c_char_p * 1)(b"--gpu-architecture=sm_90")) == 0
it.nvrtcGetCUBIN(program, image := c.create_string_buffer(1 << 20))
it.cuModuleLoadData(c.byref(module), image), it.cuModuleGetFunction(c.byref(function), module, b"k")
it.cuStreamCreate(c.byref(stream), 1), it.cuMemAlloc_v2(c.byref(y), c.c_size_t(1020))
given = (c.c_void_p * 1)(c.addressof(y))
if it.cuLaunchKernel(function, 1, 1, 1, int(sys.argv[2]), 1, 1, 0, stream, given, None):
    sys.exit("refused")
it.cuStreamSynchronize(stream)
"""


@pytest.mark.parametrize("fault", FAULTS)
def test_the_stand_in_catches(gpu, fault):
    body, threads = FAULTS[fault]
    source = f'extern "C" __global__ void __launch_bounds__(32) k(float* y) {{ {body} }}\n'
    command = [sys.executable, "-c", LAUNCH, source, str(threads)]
    environment = gpu.environment(STAND_IN_SOURCES=".")
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode != 0 and fault in ran.stderr


def compile_in_nvrtc(source, architecture):
    major = {75: 12, 90: 13}[architecture]
    path = next(Path(sys.prefix).glob(f"lib/*/site-packages/nvidia/*/lib/libnvrtc.so.{major}"))
    ctypes.CDLL(path.with_name(f"libnvrtc-builtins.so.{major}.0"))
    nvrtc = ctypes.CDLL(path)
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 24)
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None) == 0
    )
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"--fmad=false"]
    status = nvrtc.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()[:3000]


def test_nvrtc_compiles_every_kernel(gpu):
    networks = [it.stem for it in (PROJECT / "assets/networks").glob("*.sw")]
    for case in ("llama", "mean", "vit"):
        networks.append(repositories.write(repositories.cases()[case], Path(case)))
    commands = [f"inspect --kernels {it} {flag}" for it in networks for flag in ("", "--train")]
    units = [gpu.run(command).stdout for command in commands]
    assert units and all("__global__" in it for it in units)
    # Kernels that start alike are compiled together, which saves most of the time.
    entries = {}
    for path in gpu.sources.iterdir():
        start, mark, entry = path.read_text().partition('extern "C" __global__')
        entries.setdefault(start, []).append(mark + entry)
    for start, own in entries.items():
        units += [start + "".join(own[at : at + 100]) for at in range(0, len(own), 100)]

    # Each function that returns nothing is a kernel's body, or a part of one.
    files = "".join(it.read_text() for it in (PROJECT / "src/runtime/cuda/kernels").iterdir())
    used = {it.stem.rsplit("_", 1)[0] for it in gpu.sources.iterdir()}
    assert set(re.findall(r"DEVICE void (\w+)\(", files)) - used <= {"covering", "operator", "turn"}
    with ThreadPoolExecutor(2) as pool:
        for architecture in (75, 90):
            list(pool.map(compile_in_nvrtc, units, [architecture] * len(units)))
