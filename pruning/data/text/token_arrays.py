"""Token ids that come as arrays, and so are padded already."""

from collections.abc import Iterator

import numpy as np

from pruning.data.source import NO_LABEL, DecodeContext, Decoded
from pruning.data.store import Column, ColumnReader
from pruning.data.text.inputs import input_roles, is_causal
from pruning.data.text.tokens import takes_text

_USUAL_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def with_model_padding(decoded: Decoded, context: DecodeContext) -> Decoded:
    """The arrays stay as they are, unless they have the zeros on the right that a plain collate function pads with."""
    settings, names = context.preprocessing, list(context.network.signature.inputs)
    if "pad_id" not in settings.model_fields_set or not takes_text(context.network.signature):
        return decoded
    if decoded.mask_input is None:
        return decoded.model_copy(update={"pad_id": settings.pad_id}) if len(names) == 1 else decoded
    if "input_ids" not in names or not _USUAL_INPUTS.issuperset(names):
        return decoded
    if (settings.pad_id, settings.pad_type_id, settings.padding_side) == (0, 0, "right"):
        return decoded
    mask = decoded.feeds[decoded.mask_input].column

    def chunks(column: Column) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        values, masks = (ColumnReader(context.folder, each).chunks(np.arange(mask.rows)) for each in (column, mask))
        return ((chunk, real != 0) for chunk, real in zip(values, masks, strict=True))

    tokens = decoded.feeds[names.index("input_ids")].column
    if tokens.shape != mask.shape or any(ids[~real].any() or not real[:, 0].all() for ids, real in chunks(tokens)):
        return decoded
    by_token = any(len(shape) == 3 for shape in context.output_shapes.values())
    # As for text, a model that scores each token from the earlier ones is padded on the right.
    pads_left = settings.padding_side == "left" and not (
        by_token and is_causal(context.network, input_roles(context.network, decoded.title, []))
    )

    def padded(column: Column, fill: int) -> Column:
        if column.shape != mask.shape:
            return column
        with context.writer(np.dtype(column.read_as or column.dtype)) as writer:
            for values, real in chunks(column):
                values = np.where(real, values, fill)
                writer.extend(np.take_along_axis(values, real.argsort(1, kind="stable"), 1) if pads_left else values)
        return writer.finish()

    fills = {"input_ids": settings.pad_id, "token_type_ids": settings.pad_type_id}
    feeds = [
        feed.model_copy(update={"column": padded(feed.column, fills.get(name, 0))})
        for name, feed in zip(names, decoded.feeds, strict=True)
    ]
    labels = padded(decoded.labels, NO_LABEL) if decoded.labels and by_token else decoded.labels
    return decoded.model_copy(update={"feeds": feeds, "labels": labels})
