"""The tiny models' ONNX in ONNX Runtime, and GGUF's blocks against the `gguf` package."""

import json
import subprocess

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import repositories

CASES = repositories.cases()
Kind = gguf.GGMLQuantizationType


@pytest.fixture
def run(shrew, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda it: json.loads(subprocess.check_output([shrew, *it.split(), "--json"]))


def inputs_of(session):
    """Two texts, of which the second is padded; or two pictures."""
    random, given = np.random.default_rng(0), {}
    for it in session.get_inputs():
        if it.name == "pixel_values":
            sizes = [size if isinstance(size, int) else 32 for size in it.shape[1:]]
            given[it.name] = random.standard_normal((2, *sizes), "f4")
        elif it.name == "attention_mask":
            given[it.name] = (np.arange(20) < [[20], [13]]).astype("i8")
        else:
            given[it.name] = random.integers(0, 60 if it.name == "input_ids" else 2, (2, 20))
    return given


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("command", ["convert tiny", "quantize --int8 --no-calibration tiny -o"])
def test_onnx_runtime_runs_the_export(run, tmp_path, case, command):
    repositories.write(CASES[case], tmp_path / "tiny")
    run(f"{command} tiny.onnx")
    onnx.checker.check_model("tiny.onnx", full_check=True)
    session = onnxruntime.InferenceSession("tiny.onnx")
    np.savez("x.npz", **(given := inputs_of(session)))
    run("infer tiny.onnx --input x.npz -o y.npz")
    found, expected = np.load("y.npz")[session.get_outputs()[0].name], session.run(None, given)[0]
    gap = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert gap < (1e-4 if "convert" in command else 0.1)


@pytest.mark.parametrize("name", [it.name for it in gguf.quants._type_traits])
def test_blocks_hold_what_the_package_says(shrew, run, name):
    size, size_bytes = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (9, 512 // size * size_bytes), np.uint8)
    writer = gguf.GGUFWriter("w.gguf", "other")
    writer.add_tensor("w", blocks, raw_dtype=Kind[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert run("inspect w.gguf")["tensors"][0]["shape"] == [9, 512]
    row = subprocess.check_output([shrew, "inspect", "w.gguf"], text=True).splitlines()[-1]
    assert name in row.upper().split()
    run("convert w.gguf w.npy --dtype f32")
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, Kind[name])
    np.testing.assert_allclose(np.load("w.npy"), expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("flag", "kind"), [("--int4", "Q4_0"), ("--int8", "Q8_0")])
def test_the_package_reads_what_is_written(run, tmp_path, flag, kind):
    repositories.write(CASES["llama"], tmp_path / "tiny")
    run(f"quantize {flag} tiny --no-calibration --budget 0 -o tiny.gguf")
    run("convert tiny.gguf tiny.npz --dtype f32")
    reader, ours = gguf.GGUFReader("tiny.gguf"), np.load("tiny.npz")
    assert reader.fields["llama.attention.head_count_kv"].contents() == 2
    assert kind in {it.tensor_type.name for it in reader.tensors}
    for it in reader.tensors:
        assert np.array_equal(gguf.quants.dequantize(it.data, it.tensor_type), ours[it.name])
