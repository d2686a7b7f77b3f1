"""From the user's files to decoded training, validation and test splits."""

import filecmp
from contextlib import ExitStack
from pathlib import Path

from pruning.data.formats import open_sources
from pruning.data.source import DecodeContext, Decoded, Role, Source, SourcesBySplit
from pruning.origin.record import origin_of


def decode_splits(
    data: Path | None, validation: Path | None, test: Path | None, context: DecodeContext
) -> dict[Role, Decoded]:
    """Decode the splits that the files hold. There is always a training split; `holdout` draws the missing ones.

    Without `data` nothing is searched, and the test data fills every role.
    """
    with ExitStack() as stack:
        sources = _choose_sources(data, validation, test, stack, context)
        distinct = {id(source): source for source in sources.values()}
        by_source = {key: _decode(source, context) for key, source in distinct.items()}
    decoded = {role: by_source[id(source)] for role, source in sources.items()}
    for role, given in (("validation", validation), ("test", test)):
        # Competitions ship their test folder without labels.
        if not given and role in decoded and decoded["train"].labels and not decoded[role].labels:
            context.warn(f"{decoded.pop(role).title} has no labels and was not used.")
    return decoded


def _decode(source: Source, context: DecodeContext) -> Decoded:
    decoded, origin = source.decode(context), origin_of(context.network.extras)
    if origin and origin.mismatch and origin.mismatch.applies([feed.kind for feed in decoded.feeds], context.options):
        raise origin.mismatch.error()
    return decoded


def _choose_sources(
    data: Path | None, validation: Path | None, test: Path | None, stack: ExitStack, context: DecodeContext
) -> dict[Role, Source]:
    """A file may hold several splits. `validation` and `test` take precedence over the splits inside `data`."""
    opened: dict[Path, SourcesBySplit] = {}

    def sources_in(path: Path) -> SourcesBySplit:
        for known, sources in opened.items():
            if known == path or (path.is_file() and filecmp.cmp(known, path, shallow=False)):
                return sources
        return opened.setdefault(path, open_sources(path, stack, context)[1])

    def pick(path: Path, *roles: Role | None) -> Source:
        sources = sources_in(path)
        return next(sources[role] for role in roles if role in sources)

    if data is None:
        assert test
        return dict.fromkeys(("train", "validation", "test"), pick(test, "test", "validation", None, "train"))
    chosen: dict[Role, Source] = {"train": pick(data, "train", None, "validation", "test")}
    if validation:
        chosen["validation"] = pick(validation, "validation", None, "test", "train")
    if test:
        chosen["test"] = pick(test, "test", "validation", None, "train")
    for role, source in sources_in(data).items():
        if role and role not in chosen and not any(source is taken for taken in chosen.values()):
            chosen[role] = source
    for source in sources_in(data).values():
        if not any(source is taken for taken in chosen.values()):
            context.warn(f"{source.title} was not used.")
    for role, source in chosen.items():
        if len(roles := [other for other in chosen if chosen[other] is source]) > 1 and role == roles[0]:
            context.warn(f"{source.title} serves as {' and '.join(roles)} data, so the figures look too good.")
    return chosen
