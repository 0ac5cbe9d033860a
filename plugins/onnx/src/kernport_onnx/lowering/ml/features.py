"""The operators that prepare features, and that turn tensors into maps and back.

A map is a dict in an array of objects with no axes, and a sequence of maps has one axis.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport.dtypes import FLOAT32, is_float
from kernport.errors import unknown
from kernport_onnx.lowering.arrays import as_type, constant, padded, take
from kernport_onnx.lowering.host import in_numpy
from kernport_onnx.lowering.ml.scores import class_labels
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.messages import dtype_of
from kernport_onnx.nodes import Node
from kernport_onnx.values import as_data, is_numeric


def _by_feature(values: Sequence[float], dtype: Any) -> Array:
    return constant(values[0] if len(values) == 1 else values, dtype)


@lowers("ai.onnx.ml.Scaler")
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    x = x if is_float(x.dtype) else kp.cast(x, FLOAT32)
    centred = kp.subtract(x, _by_feature(offset, x.dtype))
    return as_type(kp.multiply(centred, _by_feature(scale, x.dtype)), FLOAT32)


@lowers("ai.onnx.ml.Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return kp.cast(kp.greater(x, threshold), x.dtype)


_NORMS: dict[str, Callable[[Array], Array]] = {
    "MAX": lambda x: kp.max(x, -1, keepdims=True),
    "L1": lambda x: kp.sum(kp.abs(x), -1, keepdims=True),
    "L2": lambda x: kp.sqrt(kp.sum(kp.multiply(x, x), -1, keepdims=True)),
}


@lowers("ai.onnx.ml.Normalizer")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    if norm not in _NORMS:
        raise kp.InvalidArgument(unknown("norm", norm, _NORMS))
    if (x := as_type(x, FLOAT32)).size == 0:
        return x
    divisors = _NORMS[norm](x)
    return kp.divide(x, kp.where(kp.equal(divisors, 0), 1, divisors))


@lowers("ai.onnx.ml.Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    old = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = kp.not_equal(x, x) if math.isnan(old) else kp.equal(x, old)
    new = _by_feature(imputed_value_floats or imputed_value_int64s, x.dtype)
    return kp.where(is_missing, new, x)


@lowers("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Each input is cut or filled to its stated width."""
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x[None] if x.ndim == 1 else x.reshape(x.shape[0], math.prod(x.shape[1:]))
        zero = constant(0, FLOAT32)
        parts.append(padded(as_type(rows, FLOAT32), 1, 0, width - rows.shape[1], zero))
    return kp.concat(parts, 1)


@lowers("ai.onnx.ml.ArrayFeatureExtractor", takes="anything")
def feature_extractor(x: Array, indices: Array, *, node: Node) -> Any:
    """A vector becomes one row."""
    x, indices = as_data(x), as_data(indices)
    x, indices = x[None] if x.ndim == 1 else x, indices.reshape(indices.size)
    if is_numeric(x.dtype):
        return take(x, indices, -1)
    shape = *x.shape[:-1], indices.size
    return in_numpy(node, lambda x, at: x[..., at], x, indices, returns=(shape, x.dtype))


def _finder(keys: Iterable[Any]) -> Callable[[Array], Array]:
    """From values to the place of each one's last key, or -1. NaN equals NaN."""
    places = {key if key == key else None: at for at, key in enumerate(keys)}

    def find(x: Array) -> Array:
        found = (places.get(key if key == key else None, -1) for key in x.ravel().tolist())
        return np.fromiter(found, np.intp, x.size).reshape(x.shape)

    return find


def _translate(node: Node, x: Array, keys: Sequence[Any], values: Array, default: Any) -> Any:
    if len(keys) != len(values):
        raise kp.FormatError(f"it has {len(keys)} keys, but {len(values)} values")
    find, table = _finder(keys), np.append(values, np.array(default, values.dtype))
    return in_numpy(
        node,
        lambda x: table[find(x).ravel()].reshape(x.shape),
        x,
        returns=(x.shape, table.dtype),
    )


@lowers("ai.onnx.ml.CategoryMapper", takes="anything")
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
    node: Node,
) -> Any:
    if x.dtype.hasobject:
        return _translate(node, x, cats_strings, np.array(cats_int64s, np.int64), default_int64)
    return _translate(node, x, cats_int64s, np.array(cats_strings, object), default_string)


_LISTS: dict[str, Any] = {"floats": FLOAT32, "int64s": np.int64, "strings": object, "tensor": None}


@lowers(
    "ai.onnx.ml.LabelEncoder",
    takes="anything",
    attributes=" ".join(f"keys_{kind} values_{kind}" for kind in _LISTS),
)
def label_encoder(
    x: Array,
    *,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Any = None,
    node: Node,
    **lists: Any,
) -> Any:
    if node.version == 1:
        return category_mapper(
            x,
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
            node=node,
        )
    given = {
        side: np.array(lists[name], dtype)
        for side in ("keys", "values")
        for kind, dtype in _LISTS.items()
        if (name := f"{side}_{kind}") in lists
    }
    keys, values = given["keys"], given["values"]
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    default = default if default_tensor is None else default_tensor.item()
    return _translate(node, x, keys.tolist(), values, default)


@lowers("ai.onnx.ml.OneHotEncoder", takes="anything")
def one_hot_encoder(
    x: Array,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
    node: Node,
) -> Any:
    find, count = _finder(cats_strings or cats_int64s), len(cats_strings or cats_int64s)

    def encode(x: Array) -> Array:
        places = find(np.asarray(np.trunc(x)) if is_float(x.dtype) else x)
        if not zeros and (places < 0).any():
            raise kp.InvalidArgument(f"{x[places < 0].tolist()[0]!r} is none of its categories")
        return (places[..., None] == np.arange(count)).astype(FLOAT32)

    return in_numpy(node, encode, x, returns=((*x.shape, count), FLOAT32))


@lowers("ai.onnx.ml.ZipMap")
def zip_map(
    x: Array,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    node: Node,
) -> Any:
    keys = class_labels(classlabels_int64s, classlabels_strings).tolist()
    if x.ndim not in (1, 2) or x.shape[-1] != len(keys):
        raise kp.ShapeError(f"it has {len(keys)} labels, but its input has the shape {x.shape}")
    rows = x[None] if x.ndim == 1 else x

    def zipped(rows: Array) -> Array:
        return np.array([dict(zip(keys, row, strict=True)) for row in rows.tolist()], object)

    return in_numpy(node, zipped, rows, returns=(rows.shape[:1], object))


@lowers("ai.onnx.ml.DictVectorizer", takes="anything")
def dict_vectorizer(
    x: Array,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
    node: Node,
) -> Any:
    """No operator makes a map, so it is an input of the model, which declares its values' type."""
    declared = {each.name: each.type for each in node.file.model.graph.input}[node.inputs[0]]
    dtype = dtype_of(declared.map_type.value_type.tensor_type.elem_type)
    keys, absent = string_vocabulary or int64_vocabulary, "" if dtype.hasobject else 0

    def vectorize(x: Array) -> Array:
        return np.array([[x.item().get(key, absent) for key in keys]], dtype)

    return in_numpy(node, vectorize, x, returns=((1, len(keys)), dtype))


_CASTS: dict[str, tuple[Callable[[Any], Any], Any, Any]] = {
    "TO_FLOAT": (float, 0, FLOAT32),
    "TO_INT64": (int, 0, np.int64),
    "TO_STRING": (lambda x: x if isinstance(x, str) else f"{np.float32(x):f}", "0.f", object),
}


@lowers("ai.onnx.ml.CastMap", takes="anything")
def cast_map(
    x: Array, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1, node: Node
) -> Any:
    if cast_to not in _CASTS:
        raise kp.InvalidArgument(unknown("cast_to", cast_to, _CASTS))
    cast, absent, dtype = _CASTS[cast_to]

    def as_row(x: Array) -> Array:
        values = x.item()
        keys = sorted(values) if map_form == "DENSE" else range(max_map)
        return np.array([[cast(values[key]) if key in values else absent for key in keys]], dtype)

    return in_numpy(node, as_row, x)
