import os
import subprocess
import sys
from textwrap import dedent
from unittest.mock import patch

import numpy as np

import kernport as kp


def nmse(found, wanted):
    found, wanted = (np.asarray(x).astype(np.float64) for x in (found, wanted))
    assert found.shape == wanted.shape
    return np.square(found - wanted).sum() / max(np.square(wanted).sum(), 1e-300)


def assert_close(found, wanted, tolerance):
    """NaN and each infinity are in the same places, and the rest is within an NMSE."""
    found, wanted = (np.asarray(x).astype(np.float64) for x in (found, wanted))
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (found, wanted)))
    assert nmse(found[np.isfinite(wanted)], wanted[np.isfinite(wanted)]) <= tolerance


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def backend_names():
    return [backend.name for backend in kp.backends() if backend.available]


def environment(**changes):
    """This process's environment, less the variables given as None."""
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, check=True, cwd=None, **variables):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, cwd=cwd, env=environment(**variables)
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, **options):
    """Run code in a new process, with `kp` and `np` imported."""
    preamble = "import numpy as np, kernport as kp\n"
    return run(sys.executable, "-c", preamble + dedent(code), **options)


def kernport(*arguments, **options):
    return run(sys.executable, "-m", "kernport", *arguments, **options)


def symlink(link, target):
    if sys.platform == "win32":
        import pytest

        pytest.skip("a symbolic link needs a privilege on Windows")
    link.symlink_to(target)


def install(folder, name, source):
    """Make a module a plugin of any process that has the folder in its PYTHONPATH."""
    (folder / f"{name}.py").write_text(dedent(source))
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kernport]\n{name} = {name}\n")
    return folder


def assembly_of(backend, function, *arguments):
    """The assembly of the kernels that a call launches. Nothing runs, so any target will do."""
    from kernport_jit import compiler
    from kernport_jit.runtime.batch import Batch

    listings = []

    def load(routine, signature):
        isa = backend.library.isa
        listings.append(compiler.assembly(routine.name, routine.body(signature), isa))
        return 1

    with (
        patch.object(backend.library, "load", load),
        patch.object(Batch, "replay"),
        kp.using(backend),
    ):
        function(*arguments)
    return "\n".join(listings)
