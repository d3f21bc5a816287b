"""Holds real models from the hub against transformers, sentence-transformers and timm."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer
from skimage import data

TOLERANCE = 1e-3
TEXTS = [
    "Zoë paid €12.50 for 3 crêpes in São Paulo, and wasn't sorry.",
    "東京 is far from Berlin 🙂",
    "A shrew must eat every few hours.  " * 9,
]
NEW_TOKENS = 48
PIXELS = """
@model { spare: ["*"]; }
@config { image_processor_type: null; }
@graph Pixels(x: Tensor<[N, 3, 224, 224], f32>) { output pixels: x + 0; }
"""


class Checker:
    def __init__(self, shrew: str, folder: Path) -> None:
        self.shrew, self.folder, self.failures = shrew, folder, 0

    def run(self, *arguments: str | Path) -> list[Any]:
        command = [self.shrew, *map(str, arguments), "--json", "--force", "--quiet"]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return [json.loads(line) for line in printed.splitlines()]

    def output(self, name: str, *arguments: str | Path) -> Any:
        self.run("infer", *arguments, "-o", self.folder / "out.safetensors")
        return load_file(self.folder / "out.safetensors")[name]

    def report(self, model: str, what: str, holds: bool, figure: str = "") -> None:
        print(f"{model:<42}{what:<18}{figure:<10}{'ok' if holds else 'FAILS'}", flush=True)
        self.failures += not holds

    def compare(self, model: str, what: str, found: Any, wanted: Any) -> None:
        gap = (
            np.abs(np.asarray(found) - np.asarray(wanted)).max() / np.abs(np.asarray(wanted)).max()
        )
        self.report(model, what, bool(gap <= TOLERANCE), f"{gap:.1e}")

    def tensors(self, model: str, inputs: Any, name: str, wanted: Any) -> None:
        """By shrew, and by ONNX Runtime on what shrew exports."""
        exported = self.folder / "model.onnx"
        self.run("convert", f"hf:{model}", exported)
        session = onnxruntime.InferenceSession(exported)
        given = {it.name: inputs[it.name].numpy() for it in session.get_inputs()}
        save_file(given, self.folder / "in.safetensors")
        found = self.output(name, f"hf:{model}", "--input", self.folder / "in.safetensors")
        self.compare(model, name, found, wanted)
        self.compare(model, "in ONNX Runtime", session.run([name], given)[0], wanted)

    def language(self, model: str) -> None:
        peer = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        tokenizer = hf.AutoTokenizer.from_pretrained(model)
        given = tokenizer(" ".join(TEXTS), return_tensors="pt")
        self.tensors(model, given, "logits", peer(**given).logits)
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": TEXTS[0]}]
            given = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            given = tokenizer(TEXTS[0], return_tensors="pt")
        whole = peer.generate(**given, do_sample=False, max_new_tokens=NEW_TOKENS)
        new = whole[0, given["input_ids"].shape[1] :].tolist()
        flags = ["--temperature", "0", "--max-tokens", str(NEW_TOKENS)]
        [found] = self.run("infer", f"hf:{model}", "--prompt", TEXTS[0], *flags)
        text = tokenizer.decode(new, skip_special_tokens=True)
        self.report(model, "greedy tokens", found["tokens"] == new and found["text"] == text)

    def embedding(self, model: str) -> None:
        peer = SentenceTransformer(model)
        wanted = peer.encode(TEXTS)
        flags = [part for text in TEXTS for part in ["--text", text]]
        self.compare(model, "--text", self.output("embedding", f"hf:{model}", *flags), wanted)
        given = peer.tokenizer(TEXTS, padding=True, return_tensors="pt")
        self.tensors(model, given, "embedding", wanted)

    def reranker(self, model: str) -> None:
        given = hf.AutoTokenizer.from_pretrained(model)(
            [TEXTS[1]] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
        )
        wanted = hf.AutoModelForSequenceClassification.from_pretrained(model)(**given).logits
        flags = [part for text in TEXTS for part in ["--text", text]]
        found = self.output("logits", f"hf:{model}", "--query", TEXTS[1], *flags)
        self.compare(model, "--query", found, wanted)

    def tagger(self, model: str) -> None:
        peer = hf.AutoModelForTokenClassification.from_pretrained(model)
        given = hf.AutoTokenizer.from_pretrained(model)(TEXTS[0], return_tensors="pt")
        wanted = peer(**given).logits[0].softmax(-1).max(-1).values
        [found] = self.run("infer", f"hf:{model}", "--text", TEXTS[0])
        self.compare(model, "--text", [it["score"] for it in found["tokens"]], wanted)

    def vision(self, model: str) -> None:
        if model.startswith("timm/"):
            peer = timm.create_model(f"hf-hub:{model}", pretrained=True).eval()
            read = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
        else:
            whole = hf.AutoModelForImageClassification.from_pretrained(model)
            processor = hf.AutoImageProcessor.from_pretrained(model)
            peer = lambda pixels: whole(pixels).logits  # noqa: E731
            read = lambda it: processor(it, return_tensors="pt").pixel_values[0]  # noqa: E731
        photos = [data.chelsea(), data.coffee()[:, :297], data.astronaut()[:90, :131]]
        paths = [self.folder / f"{at}.png" for at in range(len(photos))]
        for photo, path in zip(photos, paths, strict=True):
            Image.fromarray(photo).save(path)
        pixels = torch.stack([read(Image.open(path)) for path in paths])
        self.compare(model, "photos", self.output("logits", f"hf:{model}", *paths), peer(pixels))
        self.tensors(model, {"pixel_values": pixels}, "logits", peer(pixels))

        # A family that only hands its input on shows the pixels.
        source = Path(hf.utils.cached_file(model, "config.json")).parent
        plain = self.folder / model.replace("/", "-")
        plain.mkdir()
        for file in [*source.glob("*.json"), source / "model.safetensors"]:
            (plain / file.name).symlink_to(file)
        (plain / "model.sw").write_text(PIXELS)
        gap = np.abs(self.output("pixels", plain, *paths) - pixels.numpy()).max()
        self.report(model, "pixels", bool(gap < 1e-5), f"{gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shrew")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checker = Checker(parser.parse_args().shrew, Path(folder))
        for check, model in [
            (checker.language, "HuggingFaceTB/SmolLM2-135M-Instruct"),
            (checker.language, "openai-community/gpt2"),
            (checker.language, "distilbert/distilgpt2"),
            (checker.embedding, "sentence-transformers/all-MiniLM-L6-v2"),
            (checker.embedding, "intfloat/e5-small-v2"),
            (checker.reranker, "cross-encoder/ms-marco-MiniLM-L6-v2"),
            (checker.tagger, "dslim/bert-base-NER"),
            (checker.vision, "google/vit-base-patch16-224"),
            (checker.vision, "microsoft/resnet-50"),
            (checker.vision, "timm/resnet18.a1_in1k"),
            (checker.vision, "timm/resnet50.a1_in1k"),
        ]:
            check(model)
    sys.exit(checker.failures > 0)


if __name__ == "__main__":
    main()
