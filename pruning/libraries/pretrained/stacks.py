"""The lists of blocks whose length a config states, found by building the model with a field lowered by one."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from prunery._resizing import find
from pruning.origin.blueprint import Blueprint, Field, shapes_of


@dataclass(frozen=True)
class Stack:
    path: str
    length: int
    field: Field
    per_block: dict[Field, list]
    """The config's lists that have an item for each block, such as `layer_types`."""

    def kept(self, dropped: Collection[str]) -> list[int]:
        return [place for place in range(self.length) if f"{self.path}.{place}" not in dropped]

    def values(self, dropped: Collection[str]) -> dict[Field, Any]:
        kept = self.kept(dropped)
        return {self.field: len(kept)} | {field: [own[at] for at in kept] for field, own in self.per_block.items()}


def find_stacks(blueprint: Blueprint) -> list[Stack]:
    dense, fields, found = blueprint.build(), blueprint.fields(), dict[str, Stack]()
    lists = {
        path: len(module)
        for path, module in dense.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    }
    for field, length in fields.items():
        if type(length) is not int or length not in lists.values():
            continue
        beside = {other: own for other, own in fields.items() if other[:-1] == field[:-1] and isinstance(own, list)}
        per_block = {other: own for other, own in beside.items() if len(own) == length}
        values = Stack("", length, field, per_block).values([f".{length - 1}"])
        if (shorter := blueprint.try_build(blueprint.changes(values))) is None:
            continue
        shapes, dense_shapes = shapes_of(shorter), shapes_of(dense)
        for path in (path for path in lists if lists[path] == length):
            rest = {name: shape for name, shape in dense_shapes.items() if not name.startswith(f"{path}.{length - 1}.")}
            if shapes == rest != dense_shapes:
                found.setdefault(path, Stack(path, length, field, per_block))
    return list(found.values())


def removable_blocks(blueprint: Blueprint, stack: Stack) -> Iterator[str]:
    """Those whose successors are built the same one place earlier. The first stays, so that a stack is never empty."""
    dense, built = find(blueprint.build(), stack.path), dict[str, Any]()
    for place in range(1, stack.length):
        values = stack.values([f"{stack.path}.{place}"])
        if str(values) not in built:
            built[str(values)] = blueprint.try_build(blueprint.changes(values))
        shorter = built[str(values)] and find(built[str(values)], stack.path)
        if shorter and all(_is_alike(dense[at + 1], shorter[at]) for at in range(place, stack.length - 1)):
            yield f"{stack.path}.{place}"


def renumbered(tensors: Mapping[str, Tensor], kept: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """Under the names of a model whose stacks, by path, have only the kept blocks."""
    renamed = dict(tensors)
    for path, places in kept.items():
        inside = {name: renamed.pop(name) for name in list(renamed) if name.startswith(f"{path}.")}
        for name, tensor in inside.items():
            place, _, rest = name.removeprefix(f"{path}.").partition(".")
            if place.isdecimal() and int(place) in places:
                renamed[f"{path}.{places.index(int(place))}.{rest}"] = tensor
    return renamed


def _is_alike(block: nn.Module, moved: nn.Module) -> bool:
    """Settings such as a sliding window may not show on a short input. A block's own number is one less."""
    return shapes_of(block) == shapes_of(moved) and all(
        type(old) is type(new)
        and all(
            getattr(new, name, None) in ((value, value - 1) if type(value) is int else (value,))
            for name, value in vars(old).items()
            if isinstance(value, int | str | None)
        )
        for old, new in zip(block.modules(), moved.modules(), strict=False)
    )
