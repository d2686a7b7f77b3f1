"""What a model from Ultralytics carries in its archive. Its result runs on that library's code, unchanged."""

from pydantic import TypeAdapter, ValidationError

from prunery.libraries.yolo import SETTINGS_FILE
from pruning.archive.refusals import damaged
from pruning.graph.arguments import argument, operator_name
from pruning.graph.network import Network
from pruning.structure.coupling import Coupling


def is_from_ultralytics(network: Network) -> bool:
    return SETTINGS_FILE in network.extras


def onnx_metadata(network: Network) -> dict[str, str]:
    """The class names, the image size and so on, by which `YOLO("model.onnx")` predicts."""
    try:
        return TypeAdapter(dict[str, str]).validate_json(network.extras.get(SETTINGS_FILE, "{}"))
    except ValidationError as error:
        raise damaged(f"its {SETTINGS_FILE} does not map names to text") from error


def keep_chunks_equal(network: Network, coupling: Coupling) -> None:
    """Tie the parts of each `chunk`, so that the call stays true of any cut. Otherwise it becomes a split by sizes."""
    for node in network.graph.nodes:
        if operator_name(node) == "chunk":
            parts = [coupling.axes[part.name][argument(node, "dim")] for part in node.users]
            if len(parts) == argument(node, "chunks") and len({part.size for part in parts}) == 1:
                coupling.ledger.ties.extend((parts[0], part) for part in parts[1:])
                coupling.ledger.rewrites.pop(node.name, None)
