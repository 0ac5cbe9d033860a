"""Ending a stream of text at a stop string."""

from collections.abc import Collection, Generator, Iterable


class Special(str):
    """The text of a special token, which a stop string may name, though it is never shown."""

    __slots__ = ()


def involves(stop: str, token: str) -> bool:
    """Whether `stop` can take in the start of a special token, or run on from inside it.

    One that only lies inside, as "end" does in "<|im_end|>", was not meant for the token.
    """
    reaches = any(token.startswith(stop[at : at + len(token)]) for at in range(len(stop)))
    return reaches or any(stop[:-1].startswith(token[at:]) for at in range(len(token)))


def until(stop: Collection[str], pieces: Iterable[str]) -> Generator[str, None, bool]:
    """Yield the text before the first of the `stop` strings, and return whether there was one.

    They are looked for both in the text as it is shown, and with its special tokens spelled out.
    """
    held: list[str] = []  # characters that may yet turn out to be the start of one
    involved: set[str] = set()
    for piece in pieces:
        if isinstance(piece, Special):
            involved.update(string for string in stop if involves(string, piece))
            held += map(Special, piece)
        else:
            held += piece
        shown = [at for at, each in enumerate(held) if not isinstance(each, Special)]
        found, begun = [], [len(held)]
        for strings, places in (stop, shown), (involved, range(len(held))):
            text = "".join(held[at] for at in places)
            for start, at in enumerate(places):
                found += [at for string in strings if text.startswith(string, start)]
                begun += [at for string in strings if string.startswith(text[start:])]
        cut = min(found or begun)
        if before := _shown(held[:cut]):
            yield before
        if found:
            return True
        del held[:cut]
    if rest := _shown(held):
        yield rest
    return False


def _shown(characters: list[str]) -> str:
    return "".join(each for each in characters if not isinstance(each, Special))
