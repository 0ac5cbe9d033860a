"""A device whose memory only its own backend can reach, written with public names alone."""

from functools import partial

import numpy as np

import kernport as kp


class Memory:
    def __init__(self, nbytes):
        self.hidden = np.empty(nbytes, np.uint8)


class StandInDevice(kp.Device):
    name = "stand-in"

    def __init__(self):
        self.bytes_written = self.bytes_read = 0

    def allocate(self, nbytes):
        return Memory(nbytes)

    def write(self, memory, offset, data):
        self.bytes_written += data.size
        memory.hidden[offset : offset + data.size] = data

    def read(self, memory, offset, data):
        self.bytes_read += data.size
        data[:] = memory.hidden[offset : offset + data.size]


class Queue(kp.Recording):
    def __init__(self, backend):
        self.backend, self.launches = backend, []

    def capture(self, operation):
        self.backend.submit = self.launches.append
        try:
            operation()
        finally:
            del self.backend.submit

    def replay(self):
        self.backend.replays += 1
        for launch in self.launches:
            launch()


class StandIn(kp.Backend):
    """Has all that a Llama needs. It lacks the rest, softmax among them."""

    name, priority = "stand-in", 100

    def __init__(self):
        self.device, self.replays = StandInDevice(), 0

    def recording(self):
        return Queue(self)

    def submit(self, launch):
        launch()

    def launch(self, operation, *arguments, out):
        def inside(x):
            assert not isinstance(x, np.ndarray), "a host array reached the device"
            if not isinstance(x, kp.DeviceArray):
                return x
            return np.ndarray(x.shape, x.dtype, x.storage.hidden, x.offset, x.strides)

        self.submit(partial(operation, *map(inside, arguments), out=inside(out)))
        return out

    @kp.recordable
    def copy(self, x, out=None):
        return self.launch(super().copy, x, out=out)

    @kp.recordable
    def elementwise(self, expression, *operands, out=None):
        return self.launch(super().elementwise, expression, *operands, out=out)

    @kp.recordable
    def linear(self, x, w, bias=None, activation=None, residual=None, out=None):
        return self.launch(super().linear, x, w, bias, activation, residual, out=out)

    @kp.recordable
    def shared_linear(self, x, *weights, out=None):
        return self.launch(super().shared_linear, x, *weights, out=out)

    @kp.recordable
    def rms_norm(self, x, weight=None, eps=1e-5, axis=-1, out=None):
        return self.launch(super().rms_norm, x, weight, eps, axis, out=out)

    @kp.recordable
    def rope(self, x, cos, sin, interleaved=False, out=None):
        return self.launch(super().rope, x, cos, sin, interleaved, out=out)

    @kp.recordable
    def attention(
        self,
        q,
        k,
        v,
        causal=False,
        mask=None,
        scale=None,
        lengths=None,
        window=None,
        soft_cap=None,
        out=None,
    ):
        return self.launch(
            super().attention, q, k, v, causal, mask, scale, lengths, window, soft_cap, out=out
        )

    @kp.recordable
    def gather_rows(self, table, indices, out=None):
        return self.launch(super().gather_rows, table, indices, out=out)

    @kp.recordable
    def scatter_rows(self, rows, indices, out=None):
        return self.launch(super().scatter_rows, rows, indices, out=out)
