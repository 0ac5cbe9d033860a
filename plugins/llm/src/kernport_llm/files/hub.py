"""Fetching a model from the Hugging Face Hub."""

import errno
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

import kernport as kp
from kernport_llm.files.folder import FILES, read_config
from kernport_llm.files.gguf import shard_names

_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_MOVE = "HF_HOME moves it"


def download(repository: str, file: str | None) -> Path:
    """A GGUF file in the hub's cache, or without `file` the model's folder, fetched if need be."""
    try:
        try:
            return _gguf_file(repository, file) if file else _folder(repository)
        except errors.RemoteEntryNotFoundError as error:
            raise _not_in(repository, file or "config.json") from error
    except kp.KernportError:
        raise
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        name = f"{repository}:{file}" if file else repository
        raise kp.FileError(
            f"{name} is not a file or folder, and the Hugging Face Hub did not supply it: "
            + " ".join(_cause(error, repository).split())
        ) from error


def _cause(error: BaseException, repository: str) -> str:
    # Most failures come wrapped in advice to check the connection, whatever they are.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.HfHubHTTPError():
            said = f": {error.server_message}" if error.server_message else ""
            return f"{_meaning(error, repository)} (HTTP {error.response.status_code}{said})"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache does not hold all of it"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"there is no room left for the cache at {constants.HF_HUB_CACHE}; {_MOVE}"
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"the cache cannot be written ({error}); {_MOVE}"
    if type(error).__module__.startswith("http"):  # The hub's versions differ in their library.
        return f"the connection to {constants.ENDPOINT} failed: {error!r}"
    return str(error)


def _meaning(error: errors.HfHubHTTPError, repository: str) -> str:
    match error, error.response.status_code:
        case errors.GatedRepoError(), _:
            return (
                f"it is gated: ask for access at {constants.ENDPOINT}/{repository}, and {_LOG_IN}"
            )
        case errors.DisabledRepoError(), _:
            return "its repository has been disabled"
        case (errors.RepositoryNotFoundError(), _) | (_, 404):
            return f"there is no such model; if it is private, {_LOG_IN}"
        case _, 401:
            return f"the access token was not accepted: {_LOG_IN}"
        case _, 403:
            return "access is forbidden, to this token or from this network"
        case _, 429:
            return f"there were too many requests: try later, or for a higher limit {_LOG_IN}"
        case _, status if status >= 500:
            return "the server failed: try again later"
    return "the server refused"


class _DownloadBar(tqdm):
    """Shows only once there are bytes to fetch. The hub's own bars count cached files too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"leave": False})  # type: ignore[no-untyped-call]

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.unit == "B" and self.total and super().display(*args, **kwargs)


def _folder(repository: str) -> Path:
    # The settings come first, so that a model that cannot run costs no large download.
    read_config(Path(huggingface_hub.hf_hub_download(repository, "config.json")))
    return Path(
        huggingface_hub.snapshot_download(repository, allow_patterns=FILES, tqdm_class=_DownloadBar)
    )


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
