"""The settings and queries that programs written for onnxruntime make. Few change anything."""

from dataclasses import dataclass
from enum import IntEnum


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """onnxruntime's other options may be set too, and change nothing."""

    #: Unless 0, a session passes it to `kernport.set_threads`.
    intra_op_num_threads: int = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """The entries tune onnxruntime's own workings."""

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Open dimensions cost nothing here."""


class RunOptions:
    """Any of onnxruntime's options may be set, and changes nothing."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


#: It leaves the choice of backends to kernport.
DEFAULT_PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [DEFAULT_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Sessions log nothing."""
