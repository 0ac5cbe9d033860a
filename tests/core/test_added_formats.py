"""Whatever format a plugin declares is multiplied rightly, or refused at load with the reason."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from kernport import formats
from kernport_jit import Block, BlockFormat, added_formats
from kernport_jit.backend import Portable
from kernport_jit.language import bf16, f16, f32, i8, split, u8
from kernport_x86.plugin import X86
from kernport_x86.tiers import TIERS
from tests.helpers import install, kernport, nmse, normal, python
from tests.modelled import runnable

_SCALES = {"f16": (f16, "<f2"), "f32": (f32, "<f4"), "bf16": (bf16, "<u2")}


class Made(BlockFormat):
    """A byte to each code and subscale. Only `mask` of a code counts, less `bias` if signed."""

    name = "made"

    def __init__(
        self, bits=4, scale="f16", signed=False, gives=(), mask=None, factor=1, **declared
    ):
        vars(self).update(
            declared, bits=bits, scale=scale, signed=signed, gives=gives, factor=factor
        )
        self.mask = mask or (1 << (self.code_bits if self.levels else bits)) - 1
        self.bias = (self.mask + 1) // 2 * signed
        number, stored = _SCALES[scale]
        weights, spans = 32 * self.groups, 32 * self.groups // self.span
        self.fields = number, number, u8.times(weights), i8.times(spans), i8.times(spans)
        self.layout = np.dtype(
            [("scale", stored), ("offset", stored), ("codes", "u1", (weights,))]
            + [(name, "i1", (spans,)) for name in ("subscales", "suboffsets")]
        )

    def unpack(self, scale, offset, codes, subscales, suboffsets):
        codes = (codes & self.mask).view(i8) + -self.bias if self.signed else codes & self.mask
        rest = {"offset": offset, "subscales": subscales, "suboffsets": suboffsets}
        return Block(scale * self.factor, split(codes, 32), **{x: rest[x] for x in self.gives})

    def values(self, data):
        blocks = data.view(self.layout)[:, 0]

        def field(name, absent):
            x = blocks[name].reshape(len(blocks), -1)
            x = (x.astype("u4") << 16).view("f4") if x.dtype == "<u2" else x
            x = x if name in ("scale", *self.gives) else np.full(x.shape, absent)
            return x.astype(float).repeat(32 * self.groups // x.shape[1], 1)

        levels = (blocks["codes"] & self.mask).astype(int) - self.bias
        levels = np.take(self.levels, levels, mode="clip") if self.levels else levels
        scales = field("scale", 0) * self.factor * field("subscales", 1)
        return scales * (levels - self.zero) + field("offset", 0) * field("suboffsets", 1)

    def weights(self, rows, columns):
        rng = np.random.default_rng(0)
        count = rows * columns // (32 * self.groups)
        blocks = rng.integers(0, 256, count * self.layout.itemsize, np.uint8).view(self.layout)
        for name in "scale", "offset":
            x = normal(count, seed=len(name)) * (1e-9 if self.scale != "f16" else 1)
            blocks[name] = x.view("u4") >> 16 if self.scale == "bf16" else x
        if self.levels:
            blocks["codes"] %= len(self.levels)
        return kp.Weights(self.name, (rows, columns), blocks.view(np.uint8))


@contextmanager
def installed(offer):
    stored = kp.Format(offer.name, None, 32 * offer.groups, offer.block_bytes, offer.values)
    with (
        patch.dict(formats.added_formats(), {offer.name: stored}),
        patch.dict(added_formats.FORMATS, {offer.name: added_formats._restate(offer)}),
    ):
        yield


def check(offer, backend, rows=(1, 40)):
    with installed(offer), kp.using(backend):
        w = offer.weights(19, 96 * offer.groups)
        exact = kp.dequantize(w).astype(float)
        assert nmse(kp.gather_rows(w, np.arange(19)), exact) < 1e-10
        for count in rows:
            # Activations that round to bytes exactly, so that nothing excuses an error.
            x = np.random.default_rng(0).integers(-127, 128, (count, w.shape[1])).astype("f")
            x[:, ::32] = 127
            assert kp.which("linear", x, w) == backend.name
            assert nmse(kp.linear(x, w), x @ exact.T) < 1e-10


ALL = "offset", "subscales", "suboffsets"
KINDS = {
    "signed levels": Made(levels=(-127, -104, -83, -65, -1, 0, 1, 13, 25, 38, 53, 69, 89, 113)),
    "three levels": Made(2, levels=(-1.0, 0.0, 1.0)),
    "signed codes": Made(8, signed=True),
    "unsigned bytes": Made(8),
    "codes wider than declared": Made(2, mask=31),
    "a zero between levels": Made(1, zero=0.5),
    "a zero outside the levels": Made(3, zero=-200),
    "a zero and an offset": Made(zero=3, has_offset=True, gives=["offset"]),
    "an offset that is not declared": Made(7, gives=["offset"]),
    "groups without subscales": Made(zero=8, groups=3),
    "subscales in one group": Made(5, span=16, gives=ALL),
    "subscales for two groups": Made(6, groups=4, span=64, gives=ALL[:2]),
    "a float32 scale": Made(scale="f32", zero=8),
    "a scale past float16": Made(factor=1000.0, zero=8),
}


def backends():
    tiers = TIERS.values() if X86().available else ()
    return [pytest.param(None, id="portable"), *(pytest.param(x, id=x.name) for x in tiers)]


@pytest.mark.parametrize("offer", KINDS.values(), ids=KINDS)
def test_each_kind_of_format_is_right(offer):
    check(offer, kp.routing.current_route().backends[0], rows=[1])


@pytest.mark.slow
@pytest.mark.parametrize("tier", backends())
def test_each_kind_of_format_is_right_on_each_tier(tier, monkeypatch):
    backend = X86(runnable(tier, monkeypatch)) if tier else Portable()
    for offer in KINDS.values():
        check(offer, backend)


def test_any_format_is_right(search, monkeypatch):
    tiers = [each.values[0] for each in backends()]

    def one(seed):
        rng = random.Random(seed)
        bits, groups = rng.randint(1, 8), rng.choice([1, 1, 2, 3, 8])
        low = rng.choice([0, -128, -rng.randrange(1 << bits), 100])
        levels = tuple(low + rng.randrange(1 << bits) for _ in range(rng.randint(2, 16)))
        offer = Made(
            bits,
            rng.choice([*_SCALES]),
            gives=rng.choice([(), (), ALL[:1], ALL[1:2], ALL[:2], ALL[::2], ALL]),
            groups=groups,
            span=rng.choice([16, 32, 32 * groups]),
            zero=rng.choice([0, 1 << bits - 1, rng.randrange(1 << bits), 2**bits / 2 - 0.5, -3]),
            **rng.choice([{}, {"signed": True}, {"levels": levels}]),
        )
        with monkeypatch.context() as patches:
            tier = rng.choice(tiers)
            check(offer, X86(runnable(tier, patches)) if tier else Portable())

    search(one, 1)


class Unpacking(Made):
    def __init__(self, change, **declared):
        super().__init__(**declared)
        self.change = change

    def unpack(self, *fields):
        return self.change(super().unpack(*fields))


@pytest.mark.parametrize(
    ("offer", "reason"),
    [
        (Made(levels=(-1, -0.5, 0.25, 1)), "levels must be whole numbers"),
        (Made(levels=(-200, 200)), "at most 255 apart"),
        (Made(levels=tuple(range(32))), "1 to 16 levels"),
        (Made(12, mask=255), "bits must be from 1 to 8"),
        (Made(span=8, gives=["subscales"]), "span must be 16 or"),
        (Made(zero=None), "zero must be a number"),
        (Made(has_offset=True), "gives no offset"),
        (Made(gives=["suboffsets"]), "but no offset"),
        (Unpacking(lambda x: x._replace(codes=x.codes[:1]), groups=2), "2 vectors of 32 bytes"),
        (Unpacking(lambda x: x._replace(codes=[x.codes[0].to(f32)])), "of 32 bytes"),
        (Unpacking(lambda x: x._replace(scale=x.scale.repeat(2))), "scale of made must be"),
        (Unpacking(lambda x: x._replace(subscales=x.scale)), "subscales must be whole"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_kernels_cannot_take_is_refused_with_the_reason(offer, reason):
    with pytest.raises(kp.KernportError, match=reason), installed(offer):
        pass


FORMAT = """
    import numpy as np, kernport as kp

    def decode(data):
        return data.astype(np.float32)

    @kp.hookimpl
    def kernport_formats():
        return [kp.Format({})]
"""


def test_formats_that_clash_or_misjudge_their_blocks_are_left_out_by_any_first_call(tmp_path):
    reasons = {
        "'mine', 900, 1, 1, decode": None,
        "'mine', None, 1, 1, decode": "already named 'mine'",
        "'q4_0', None, 1, 1, decode": "already named 'q4_0'",
        "'second', 900, 1, 1, decode": "mine already has the ggml type 900",
        "'third', 2, 1, 1, decode": "q4_0 already has the ggml type 2",
        "'Fourth', None, 1, 1, decode": "'Fourth' needs a name in lower case",
        "'fifth', None, 1.5, 1, decode": "'fifth' needs a name in lower case and whole sizes",
        "'sixth', None, 2, 1, decode": "the decode of sixth must give 2 values",
        "'seventh', None, 1, 1, decode, abs": "the encode of seventh must give 1 bytes",
    }
    for at, arguments in enumerate(reasons):
        install(tmp_path, f"plugin{at}", FORMAT.format(arguments))
    warnings = python("kp.quantize(np.ones((1, 32)), 'q4_0')", PYTHONPATH=tmp_path).stderr
    assert [each for each in reasons.values() if each and each not in warnings] == []
    assert warnings.count("PluginWarning: ") == len(reasons) - 1


def test_kernels_for_a_format_that_has_some_are_left_out(tmp_path):
    source = """
        import kernport as kp

        @kp.hookimpl
        def kernport_block_formats():
            from kernport_jit.kernels.formats import Q4_0

            class Mine(Q4_0):
                name, zero = "Q4_0", 7

            return [Mine()]
    """
    code = "print(kp.linear(np.ones(32, 'f'), kp.quantize(np.ones((1, 32)), 'q4_0')).round())"
    done = python(code, PYTHONPATH=install(tmp_path, "mine", source))
    assert done.stdout == "[32.]\n"
    assert "already named 'q4_0'" in done.stderr


def test_a_command_cannot_take_the_name_of_another(tmp_path):
    source = """
        import click, kernport as kp

        @kp.hookimpl
        def kernport_commands():
            return [click.Command("backends")]
    """
    done = kernport("backends", PYTHONPATH=install(tmp_path, "mine", source))
    assert "fallback" in done.stdout
    assert "already named 'backends'" in done.stderr
