"""The ONNX models that are measured and tested, downloaded or exported from published weights.

python benchmarks/onnx_zoo.py [NAME ...]
"""

import sys
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from platformdirs import user_cache_path

OPSET = 17
GPT2_LAYERS, GPT2_HEADS, GPT2_WIDTH = 6, 12, 64
PAST = [f"past.{layer}.{kind}" for layer in range(GPT2_LAYERS) for kind in ("key", "value")]


def model_path(name):
    """The model's file, which is made on first use and kept in the user's cache folder."""
    if name in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*DOWNLOADS[name]))
    path = user_cache_path("kernport-zoo", ensure_exists=True) / f"{name}.onnx"
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as folder:
            EXPORTS[name](draft := Path(folder, path.name))
            draft.replace(path)
    return path


def feeds(name, batch=1, length=16, past=0, seed=0):
    """Random inputs. `length` counts tokens, and `past` those already in distilgpt2's cache."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1000, 30000, (batch, length))
    mask = np.ones((batch, past + length), np.int64)
    if name.startswith("minilm"):
        mask[1:, length - length // 4 :] = 0
        return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
    if name == "distilgpt2":
        shape = batch, GPT2_HEADS, past, GPT2_WIDTH
        return {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": np.tile(past + np.arange(length), (batch, 1)),
            **{key: rng.standard_normal(shape, np.float32) for key in PAST},
        }
    return {"pixels": rng.standard_normal((batch, 3, 224, 224), np.float32)}


def next_feeds(results):
    """The step of greedy decoding that follows distilgpt2's results, with the cache among them."""
    logits, *past = results
    batch, _, position, _ = past[0].shape
    return {
        "input_ids": logits[:, -1:].argmax(-1),
        "attention_mask": np.ones((batch, position + 1), np.int64),
        "position_ids": np.full((batch, 1), position),
        **dict(zip(PAST, past, strict=True)),
    }


def _export(model, function, example, axes, outputs, path):
    """Save `function(*example.values())`, which uses the model's weights."""
    import torch

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    wrapper = Wrapper()
    wrapper.model = model
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            wrapper.eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=[*example],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )


def _export_classifier(model, path):
    axes = {"pixels": {0: "batch"}, "logits": {0: "batch"}}
    _export(model, lambda x: model(x).logits, feeds("images", 2), axes, ["logits"], path)


def _published_classifier(repository, path, **options):
    from transformers import AutoModelForImageClassification

    _export_classifier(AutoModelForImageClassification.from_pretrained(repository, **options), path)


def _resnet18(path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    renames = {
        "resnet.embedder.embedder.convolution": "conv1",
        "resnet.embedder.embedder.normalization": "bn1",
        "classifier.1": "fc",
        ".layers.": ".",
        "shortcut.convolution": "downsample.0",
        "shortcut.normalization": "downsample.1",
        **{f"layer.{at}.convolution": f"conv{at + 1}" for at in range(2)},
        **{f"layer.{at}.normalization": f"bn{at + 1}" for at in range(2)},
        **{f"resnet.encoder.stages.{at}": f"layer{at + 1}" for at in range(4)},
    }

    def published(key):
        for ours, theirs in renames.items():
            key = key.replace(ours, theirs)
        return key

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({key: weights[published(key)] for key in model.state_dict()})
    _export_classifier(model, path)


def _depthwise(path):
    """MobileNetV2 with random weights, and batch norms that have seen its activations."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    _export_classifier(model, path)


def _distilgpt2(path):
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )

    def step(tokens, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(GPT2_LAYERS):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        result = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    present = [key.replace("past", "present") for key in PAST]
    axes = {
        **{key: {0: "batch", 1: "length"} for key in ("input_ids", "position_ids", "logits")},
        "attention_mask": {0: "batch", 1: "total"},
        **{key: {0: "batch", 2: "past"} for key in PAST},
        **{key: {0: "batch", 2: "total"} for key in present},
    }
    _export(model, step, feeds("distilgpt2", 2, 5, past=3), axes, ["logits", *present], path)


DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
}
EXPORTS = {
    "resnet18": _resnet18,
    "depthwise": _depthwise,
    "distilgpt2": _distilgpt2,
    "resnet50": partial(_published_classifier, "microsoft/resnet-50"),
    "vit": partial(
        _published_classifier, "google/vit-base-patch16-224", attn_implementation="eager"
    ),
}
NAMES = [*DOWNLOADS, *EXPORTS]

if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        print(each, model_path(each), flush=True)
