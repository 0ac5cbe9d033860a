"""How far each backend's logits are from a float32 pass of transformers over the same weights.

python benchmarks/accuracy.py HuggingFaceTB/SmolLM2-360M-Instruct MODEL.gguf ...

The first argument is the model in safetensors, and the files are conversions of it.
"""

from pathlib import Path
from pydoc_data.topics import topics

import click
import gguf
import torch
import transformers
from tabulate import tabulate

import kernport as kp
from kernport_llm import Model

TEXTS = "objects", "execmodel", "customization", "exceptions"  # Prose from Python's manual.
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def load_weights(peer: transformers.PreTrainedModel, file: Path) -> None:
    """Give the peer the file's weights, as the gguf package reads them."""
    config, stored = peer.config, {each.name: each for each in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in peer.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the two halves of each head.
            values = values.reshape(-1, config.head_dim // 2, 2, config.hidden_size).swapaxes(1, 2)
        parameter.copy_(values.reshape(parameter.shape))


def same_greedy_answer(source: str, peer: transformers.PreTrainedModel, tokens: int) -> bool:
    model = Model.load(source)
    ids = model.tokenizer.encode_chat(QUESTION)
    theirs = peer.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)[
        0, len(ids) :
    ]
    ours = model.generate_ids(ids, max_tokens=len(theirs), temperature=0, ignore_eos=True)
    return list(ours) == theirs.tolist()


@click.command(help=__doc__)
@click.argument("source")
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@torch.no_grad()
def main(source: str, files: tuple[Path, ...]) -> None:
    peer = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    print("The same 64 greedy tokens from safetensors:", same_greedy_answer(source, peer, 64))
    backends = [backend.name for backend in kp.backends() if backend.available]
    table = []
    for file in files:
        load_weights(peer, file)
        model = Model.load(file)
        texts = [model.tokenize(" ".join(topics[name].split()))[:512] for name in TEXTS]
        exact = torch.cat([peer(torch.tensor([ids])).logits[0] for ids in texts]).log_softmax(-1)
        table.append(row := [file.stem])
        for name in backends:
            with kp.using(name):
                ours = torch.cat([torch.tensor(model.logits(ids)) for ids in texts]).log_softmax(-1)
            row.append((exact.exp() * (exact - ours)).sum(-1).mean().item())
    print(tabulate(table, ["Mean KL divergence", *backends], "github", floatfmt=".4f"))


if __name__ == "__main__":
    main()
