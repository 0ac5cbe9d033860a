"""A model as its files describe it, in the same terms whatever their format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport_llm.rope import Rope

if TYPE_CHECKING:
    from kernport_llm.families import Network
    from kernport_llm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    context: int
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    kv_heads: int
    head_width: int
    norm_eps: float
    rope: Rope
    tied: bool  # whether the embedding also projects to logits

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise kp.FormatError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
            )
        if self.head_width % 2:
            raise kp.FormatError(f"rope needs heads of an even width, not {self.head_width}")


@dataclass(frozen=True)
class Tensor:
    """A tensor that is still in its file."""

    name: str  # as the file spells it
    format: str
    shape: tuple[int, ...]
    data: memoryview
    release: Callable[[], None]


class Tensors:
    """Hands out each tensor once, by its GGUF name, so that none can go unnoticed."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self._path = path
        self._listing = list(tensors.values())
        self._left = dict(tensors)
        self.quantize: str | None = None  # the format to convert matrices to

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def listing(self) -> list[Tensor]:
        """Every tensor as it is stored, whether or not it has been handed out."""
        return list(self._listing)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self._listing)

    def matrix(self, name: str, rows: int, columns: int) -> kp.Weights:
        tensor = self._take(name, (rows, columns))
        weights = kp.Weights(tensor.format, (rows, columns), tensor.data, tensor.release)
        if self.quantize is None or self.quantize == tensor.format:
            return weights
        if columns % (block := kp.FORMATS[self.quantize].block):
            raise kp.Unsupported(
                f"cannot quantize {tensor.name} to {self.quantize}: "
                f"its {columns} columns do not split into blocks of {block}"
            )
        converted = kp.quantize(kp.dequantize(weights), self.quantize)
        tensor.release()
        return converted

    def vector(self, name: str, length: int) -> NDArray[np.float32]:
        tensor = self._take(name, (length,))
        return kp.dequantize(kp.Weights(tensor.format, (1, length), tensor.data)).reshape(length)

    def refuse_leftovers(self) -> None:
        """A tensor that nothing asked for stands for arithmetic that would be left out."""
        for tensor in self._left.values():
            raise kp.Unsupported(f"{self._path}: a model with {tensor.name} is not supported")

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._left.pop(name, None)
        if tensor is None:
            raise kp.FormatError(f"{self._path}: the tensor {name} is missing")
        if tensor.shape != shape:
            raise kp.FormatError(
                f"{self._path}: {tensor.name} has shape {tensor.shape}, "
                f"but the model's settings call for {shape}"
            )
        return tensor


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Tensors
    end_ids: frozenset[int]
    build_tokenizer: Callable[[], "Tokenizer"]
    #: The publisher's choice of temperature, top_k, top_p, min_p and repetition_penalty, if any.
    sampling: Mapping[str, float] = field(default_factory=dict)

    def build_network(self) -> "Network":
        """This takes the tensors, so it can be done once."""
        from kernport_llm.families import FAMILIES

        network = FAMILIES[self.config.family](self.config, self.tensors)
        self.tensors.refuse_leftovers()
        return network
