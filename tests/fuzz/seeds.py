"""Writes small well-formed files for the fuzzer to start from: a folder for each target."""

import gzip
import io
import json
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import onnx
from onnx.backend.test.case import node

PROJECT = Path(__file__).parents[2]
MAX_BYTES = 16 << 10
NETWORK = """
@graph Forward(x: Tensor<[N, 32], f32>) {
    param w: Tensor<[2, 32], f32> { init: "normal(0, 1)"; };
    output y: relu(linear(x, w));
}
"""
Seeds = Iterator[tuple[str, bytes]]


def programs() -> Seeds:
    for path in PROJECT.glob("assets/*/*.sw"):
        # Small sizes keep a run short.
        yield "sw", re.sub(r"\b\d{3,}\b", "8", path.read_text()).encode()
    manual = (PROJECT / "docs/sw-language.md").read_text()
    for example in re.findall(r"```sw\n(.*?)```", manual, re.S):
        yield "sw", re.sub(r"\b\d{3,}\b", "8", example).encode()


def arrays() -> Seeds:
    for shape in [(5,), (2, 3, 4)]:
        header = struct.pack(f">2xBB{len(shape)}I", 8, len(shape), *shape)
        yield "idx", header + bytes(int(np.prod(shape)))
        yield "idx", gzip.compress(header + bytes(int(np.prod(shape))))
    for dtype in ["<f4", ">f8", "<f2", "|b1", "<i8", "<c8", "|u1"]:
        array = np.arange(6).reshape(2, 3).astype(dtype)
        for save, value in [(np.save, array), (np.save, array.T), (np.savez_compressed, array)]:
            save(file := io.BytesIO(), value)
            yield "npy", file.getvalue()


def checkpoints() -> Seeds:
    for path in PROJECT.glob("tests/fixtures/*.pt"):
        yield "pickle", path.read_bytes()
    yield "pickle", zipfile.ZipFile(PROJECT / "tests/fixtures/zip.pt").read("zip/data.pkl")


def ggufs(folder: Path) -> Seeds:
    """A whole Llama, and beside it one block of each type."""
    shapes = {"token_embd": (8, 4), "output_norm": (4,)}
    shapes |= {f"blk.0.{it}_norm": (4,) for it in ["attn", "ffn"]}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes |= {f"blk.0.{it}": (4, 4) for it in matrices}
    for index, (kind, (_, size)) in enumerate(gguf.GGML_QUANT_SIZES.items()):
        writer = gguf.GGUFWriter(folder / "seed.gguf", "llama")
        if index < 2:
            for add in ["context_length", "embedding_length", "feed_forward_length"]:
                getattr(writer, f"add_{add}")(4)
            writer.add_block_count(1)
            writer.add_head_count(2)
            writer.add_tokenizer_model(["llama", "gpt2"][index])
            writer.add_token_list(["<unk>", "<s>", "</s>", "a", "b", "ab", "<0x0A>", "▁"])
            writer.add_token_types([2, 3, 3, 1, 1, 1, 6, 1])
            writer.add_token_scores([0.0] * 8)
            writer.add_token_merges(["a b"])
            writer.add_eos_token_id(2)
            for name, shape in shapes.items():
                writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor("block", np.ones((1, size), np.uint8), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield "gguf", (folder / "seed.gguf").read_bytes()


def operators() -> Seeds:
    """ONNX's own cases, with every input but the first as a weight, which an edit can change."""
    for case in node.collect_testcases(None):
        model, inputs = case.model, case.data_sets[0][0]
        if "expanded" in case.name or not all(hasattr(it, "dtype") for it in inputs):
            continue
        for info, value in list(zip(model.graph.input, inputs, strict=True))[1:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
        yield "lowering", model.SerializeToString()
        yield "onnx", model.SerializeToString()


def written(shrew: Path, folder: Path) -> Seeds:
    """What shrew itself writes, in each format, scheme and layout."""

    def run(arguments: str) -> bytes:
        command = [shrew, *arguments.split(), "-q", "-o", "-"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout

    (folder / "net.sw").write_text(NETWORK)
    np.savez(folder / "data.npz", x=np.eye(32, dtype=np.float32), target=np.arange(32) % 2)
    (folder / "net").write_bytes(run("train net.sw --dataset data.npz --checkpoint run"))
    yield "safetensors", (folder / "run").read_bytes()
    header = {
        "a.weight": {"dtype": "F8_E4M3", "shape": [2, 2], "data_offsets": [0, 4]},
        "a.weight_scale": {"dtype": "F32", "shape": [], "data_offsets": [4, 8]},
    }
    text = json.dumps(header).encode()
    yield "safetensors", struct.pack("<Q", len(text)) + text + bytes(range(8))
    for version in ["shrew-v1", "shrew-v2"]:
        yield "checkpoint", run(f"convert net --to {version}")
    for layout in ["row-major", "column-major", "tiled", "coo", "csr", "csc", "csf"]:
        yield "hurray", run(f"convert net --to hurray-stream --layout {layout}")
    static = "int8 --calibrate data.npz --activations static"
    for scheme in ["int8", "int4", "int4 --asymmetric", static, "nf4", "mxfp4"]:
        (folder / "small").write_bytes(run(f"quantize net --scheme {scheme}"))
        yield "safetensors", (folder / "small").read_bytes()
        yield from (("hurray", run(f"convert small --to {it}")) for it in ["hrry", "hurray-stream"])
        yield from ((it, run("convert small --to onnx")) for it in ["onnx", "lowering"])


def main() -> None:
    shrew, corpus = (Path(it).absolute() for it in sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seeds = [*programs(), *arrays(), *checkpoints(), *ggufs(folder), *written(shrew, folder)]
    for index, (target, content) in enumerate([*seeds, *operators()]):
        if len(content) <= MAX_BYTES:
            (corpus / target).mkdir(parents=True, exist_ok=True)
            (corpus / target / str(index)).write_bytes(content)


if __name__ == "__main__":
    main()
