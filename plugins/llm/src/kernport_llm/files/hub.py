"""Fetching a model from the Hugging Face Hub."""

from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

import kernport as kp
from kernport_llm.files.folder import FILES, read_config
from kernport_llm.files.gguf import shard_names


def download(repository: str, file: str | None) -> Path:
    """A GGUF file in the hub's cache, or without `file` the model's folder, fetched if need be."""
    try:
        try:
            return _gguf_file(repository, file) if file else _folder(repository)
        except RemoteEntryNotFoundError as error:
            raise _not_in(repository, file or "config.json") from error
    except kp.KernportError:
        raise
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        name, reason = f"{repository}:{file}" if file else repository, " ".join(str(error).split())
        raise kp.FileError(
            f"{name} is not a file or folder, and the Hugging Face Hub did not supply it: {reason}"
        ) from error


def _folder(repository: str) -> Path:
    # The settings come first, so that a model that cannot run costs no large download.
    read_config(Path(huggingface_hub.hf_hub_download(repository, "config.json")))
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=FILES))


def _gguf_file(repository: str, file: str) -> Path:
    inside = PurePosixPath(file)
    if inside.is_absolute() or ".." in inside.parts or inside.suffix.lower() != ".gguf":
        raise kp.InvalidArgument(
            f"{repository}:{file} does not name a GGUF file, as {repository}:model.gguf would"
        )
    paths = [huggingface_hub.hf_hub_download(repository, name) for name in shard_names(file)]
    return Path(paths[0])


def _not_in(repository: str, file: str) -> kp.FileError:
    files = huggingface_hub.list_repo_files(repository)
    if missing := [name for name in shard_names(file) if name not in files]:
        file = missing[0]
    models = sorted({shard_names(name)[0] for name in files if name.lower().endswith(".gguf")})
    offer = f"; name one of its GGUF files after a colon: {', '.join(models)}" if models else ""
    return kp.FileError(f"{repository} on the Hugging Face Hub has no {file}{offer}")
