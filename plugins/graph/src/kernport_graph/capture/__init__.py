"""Learns what a traced function reads besides its arguments, so that no replay is out of date.

Python has no hook for reading a variable, and NumPy has none for reading an array. So the trace
runs under `sys.settrace`, and each instruction is mirrored on a shadow of the interpreter's stack.
The function itself sees its own objects, untouched.

- `bytecode` and `frames` follow the instructions.
- `reads` and `calls` say what an instruction depends on, by the `kinds` of its operands.
- `guards` and `arrays` note that, and check it before each replay.

Code that cannot be followed counts as reading all that it is given.
"""
