"""The types of token, apart from the tokenizers, whose library is slow to import."""

from enum import IntEnum


class Kind(IntEnum):
    """By their numbers in GGUF."""

    SYMBOL = -1  # not in GGUF: always one token, but otherwise part of the text round it
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4  # cuts the text in two, as a control token does, but is printed
    UNUSED = 5
    BYTE = 6
