"""`kernport inspect`: what a model is made of, and what would run it."""

import json
import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import kernport as kp
from kernport_llm.commands.common import device_option, model_argument

if TYPE_CHECKING:
    from kernport_llm.checkpoint import Tensor
    from kernport_llm.model import Model

_SIZES = (
    "layers",
    "width",
    "feed_forward_width",
    "heads",
    "kv_heads",
    "head_width",
    "vocabulary",
    "context",
)


@click.command()
@model_argument
@device_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def inspect(source: str, device: str | None, as_json: bool) -> None:
    """Show MODEL's family, sizes and formats, their backends, and whether it can take text."""
    from tabulate import tabulate

    from kernport_llm.files import open_checkpoint
    from kernport_llm.model import Model

    home = kp.device(device) if device else None  # A slip in its name costs no download.
    checkpoint = open_checkpoint(source)
    model = Model(checkpoint, home)  # What would not load is refused here too.
    config, formats = model.config, _formats(checkpoint.tensors.listing(), model.device.name)
    facts = {
        "family": config.family,
        **{total: sum(row[total] for row in formats) for total in ("parameters", "bytes")},
        **{size: getattr(config, size) for size in _SIZES},
        "tied_embeddings": config.tied,
        "device": model.device.name,
        **_text_facts(model),
    }
    if as_json:
        click.echo(json.dumps(facts | {"formats": formats}, indent=2))
        return
    rows = [(name.replace("_", " "), _shown(value)) for name, value in facts.items()]
    click.echo(tabulate(rows, tablefmt="plain", disable_numparse=True) + "\n")
    click.echo(tabulate(formats, "keys", intfmt=",", missingval="-"))


def _text_facts(model: "Model") -> dict[str, str]:
    """A model loads without these, and then works only by ids, or cannot chat."""
    try:
        tokenizer = model.tokenizer
        tokenizer.encode("Hi")
    except kp.KernportError as error:
        return {"tokenizer": f"refused: {error}", "chat_template": "needs a tokenizer"}
    template = "yes" if tokenizer.chat_template else "none"
    try:
        if tokenizer.chat_template:
            tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    except kp.KernportError as error:
        template = f"refused: {error}"
    return {"tokenizer": "yes", "chat_template": template}


def _formats(tensors: "list[Tensor]", device: str) -> list[dict[str, Any]]:
    groups: defaultdict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    for tensor in tensors:
        group = groups[tensor.format, _backend(tensor, device)]
        group.update(tensors=1, parameters=math.prod(tensor.shape), bytes=tensor.data.nbytes)
    rows = [{"format": key[0], **totals, "backend": key[1]} for key, totals in groups.items()]
    return sorted(rows, key=lambda row: row["bytes"], reverse=True)


def _backend(tensor: "Tensor", device: str) -> str | None:
    """That of a product with the tensor. Norms and biases have none."""
    if len(tensor.shape) < 2:
        return None
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    x = kp.to_device(np.zeros((1, shape[1]), np.float32), device)
    return kp.which("linear", x, kp.Weights(tensor.format, shape, tensor.data))


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
