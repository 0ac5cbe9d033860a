from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import kernport as kp
from kernport_graph import jit
from kernport_graph.graph import Graph, Tensor
from kernport_graph.memory import plan_memory


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 99), st.integers(0, 99)), max_size=30)
)
def test_buffers_that_are_live_together_never_overlap(steps):
    tensors, calls, last_use = [Tensor.new((7,), np.dtype("u1"))], [], {0: 0}
    for time, (size, *picks) in enumerate(steps, 1):
        read = [pick % time for pick in picks]
        tensors.append(out := Tensor.new((size,), np.dtype("u1")))
        calls.append(kp.Call("any", tuple(tensors[i] for i in read), out.shape, out.dtype, out))
        last_use |= dict.fromkeys([*read, time], time)
    plan = plan_memory(Graph(tensors[:1], calls, tensors[-1:]))

    extents = [(start := plan.offsets[each.storage], start + each.size) for each in tensors]
    assert all(start % 64 == 0 and stop <= plan.nbytes for start, stop in extents)
    for earlier, later in combinations(range(len(tensors)), 2):
        if last_use[earlier] >= later:
            assert not set(range(*extents[earlier])) & set(range(*extents[later]))


def test_a_large_result_s_memory_is_reused_only_when_no_view_of_it_is_left():
    add, x = jit(kp.add), np.zeros(9_000_000, np.float32)
    first = add(x, 1.0)
    address, view = first.ctypes.data, first.reshape(3, -1).T[5:]
    del first
    for _ in range(3):
        x += 1
        assert add(x, 1.0).ctypes.data != address
    assert (view == 1).all()

    addresses = {add(x, 1.0).ctypes.data for _ in range(3)}
    filler = np.empty_like(x)
    assert addresses == {add(x, 1.0).ctypes.data} != {filler.ctypes.data}
