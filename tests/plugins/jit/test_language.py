import ml_dtypes
import numpy as np
import pytest

import kernport as kp
from kernport_jit import CpuBackend, Kernel
from kernport_jit import language as kl
from tests.helpers import normal, python

NATIVE = [each for each in kp.backends() if isinstance(each, CpuBackend) and each.available]


@pytest.fixture(params=NATIVE, ids=lambda backend: backend.name)
def backend(request):
    with kp.using(request.param):
        yield request.param


def launch(backend, function, *arguments, tasks=1):
    batch = backend.recording()
    batch.launch(Kernel(function), tasks, 1, *arguments)
    batch.replay()
    return arguments[-1]


def same_floats(found, wanted):
    bits = f"u{found.itemsize}"
    with np.errstate(invalid="ignore"):
        return ((found.view(bits) == wanted.view(bits)) | np.isnan(found) & np.isnan(wanted)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_convert_exactly(backend, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    # Each pattern of the upper bits, with the lower ones at and beside every place of a tie.
    lows = np.uint32([tie + nudge for tie in range(0, 2**16, 2**12) for nudge in (0, 1, 2**12 - 1)])
    wide = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32)
    with np.errstate(all="ignore"):
        assert same_floats(kp.cast(every, np.float32), every.astype(np.float32))
        assert same_floats(kp.cast(wide, dtype), wide.astype(dtype))


def test_exp_is_within_two_ulp_over_the_whole_range(backend):
    x = np.arange(0, 2**32, 1021, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        exact = np.exp(x.astype(np.float64))
        found, rounded = kp.exp(x), exact.astype(np.float32)
    finite = np.isfinite(rounded)
    assert same_floats(found[~finite], rounded[~finite])
    assert (abs(found[finite] - exact[finite]) / np.spacing(rounded[finite])).max() < 2


@pytest.mark.parametrize(("rows", "columns"), [(2, 8), (8, 8), (8, 1), (16, 4), (4, 16)])
def test_transpose(backend, rows, columns):
    def kernel(_, x, out):
        for index, column in enumerate(kl.transpose([x.at(r).load(columns) for r in range(rows)])):
            out.at(index).store(column)

    x = normal(rows, columns)
    assert (launch(backend, kernel, x, np.empty((columns, rows), np.float32)) == x.T).all()


def test_spans_touch_each_element_once_and_no_other(backend):
    def kernel(count, out):
        for span in kl.spans(count, unroll=4):
            out.at(count)[span] += 1

    counts = launch(backend, kernel, np.zeros((150, 150), np.int16), tasks=150)
    assert (counts == np.tri(150, k=-1)).all()


def test_loops_and_branches_run_as_python_would(backend):
    def kernel(start, out):
        number, steps = kl.Var(start + 1), kl.Var(0)
        for _ in kl.loop_while(lambda: number.value != 1):
            half, odd = divmod(number.value, 2)
            number.value = kl.where(odd == 1, 3 * number.value + 1, half)
            steps.value += 1
        out.data[start] = steps.value

    collatz = [0, 1, 7, 2, 5, 8, 16, 3, 19]
    assert launch(backend, kernel, np.zeros(9, np.int64), tasks=9).tolist() == collatz


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda task: bool(task > 0), "use when"),
        (lambda task: task + task.to(kl.f32), "expected int64"),
        (lambda task: task * 0.5, "no value of int64"),
        (lambda task: task / 2, "has no div"),
    ],
)
def test_a_mistake_in_a_kernel_is_a_python_error(backend, mistake, cause):
    def kernel(task, _):
        mistake(task)

    with pytest.raises(TypeError, match=cause):
        launch(backend, kernel, 0)


def test_kernels_can_be_imported_without_llvm():
    code = """
        import sys
        sys.modules["llvmlite"] = None
        reasons = {backend.name: backend.reason for backend in kp.backends()}
        print(kp.add(np.float32([1]), 2), reasons["portable"])
    """
    assert python(code).stdout.startswith("[3.] llvmlite is not installed")
