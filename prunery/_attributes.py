"""Find the new values of attributes such as `num_heads`, by trying them.

A module whose inputs are the pruned graph's must give one of that graph's tensors. Where it does not, the sizes that
its code reads are changed, as few as possible, until it does.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, wraps
from itertools import chain, combinations, islice, product
from types import CodeType
from typing import Any

from torch import Tensor, nn

from prunery._export import plain, tensors_in
from prunery._reference import Reference, Watch, cloned, floats_in
from prunery._resizing import assign, find

_MOST_TRIES = 150
"""For one module. More would find rarer combinations, and make the error for a literal size slower to come."""
_LEAST_TELLING_SIZE = 8
"""A smaller number, such as a layer's index, often equals a size by chance."""

Resized = list[tuple[int, int]]
"""Sizes before and after the cut."""


class AttributeSearch:
    def __init__(
        self,
        reference: Reference,
        resized: Mapping[str, Resized],
        dense_inputs: Mapping[str, list[tuple[int, ...]]],
        dense_widths: Mapping[str, int],
    ) -> None:
        """All by module path. `dense_widths` has the stand-ins whose part changed the number of features."""
        self._reference, self._resized = reference, resized
        self._dense_inputs, self._dense_widths = dense_inputs, dense_widths
        self._searched: set[str] = set()

    def run(self, model: nn.Module, called: nn.Module) -> None:
        """Changes the attributes in place, and leaves every `forward` wrapped: give it a copy."""
        for path, module in model.named_modules():
            if _own_sizes(module) or any(_below(name, path) for name in self._dense_widths):
                module.forward = wraps(module.forward)(partial(self._forward, path, module, module.forward))
        self._reference.call(called)

    def follow_tensors(self, model: nn.Module) -> None:
        """Gives each size that equals one of a tensor below its module that tensor's new size, unchecked."""
        for path, module in model.named_modules():
            new_sizes = {old: new for old, new in reversed(self._resized_below(path)) if old >= _LEAST_TELLING_SIZE}
            sizes = _own_sizes(module).items()
            _set(module, {name: new_sizes[old] for name, old in sizes if type(old) is int and old in new_sizes})

    def _resized_below(self, path: str) -> Resized:
        """The nearest first."""
        near = sorted((name for name in self._resized if name == path or _below(name, path)), key=len)
        return [(old, new) for name in near for old, new in self._resized[name] if old != new and min(old, new) > 0]

    def _forward(self, path: str, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        inputs = (args, kwargs)
        if path in self._searched or not all(map(self._is_right, floats_in(inputs)[:1])):
            return forward(*args, **kwargs)

        def attempt() -> bool:
            args, kwargs = cloned(inputs)
            try:
                outputs = floats_in(plain(forward(*args, **kwargs)))
            except Exception:
                return False
            return all(map(self._is_right, outputs[:1]))

        self._searched.add(path)
        if not attempt():
            self._search(module, self._choices(path, module, tensors_in(inputs)), attempt)
        return forward(*args, **kwargs)

    def _search(self, module: nn.Module, choices: dict[str, list], attempt: Callable[[], bool]) -> None:
        """If nothing works, keep what got furthest, so that the line which then fails is the one at fault."""
        old = {name: find(module, name) for name in choices}
        progress: list[tuple[int, dict[str, Any]]] = []
        right: list[bool] = []
        # The others may be read by a function that is handed the module, as transformers' attention functions are.
        unread = _unread_sizes(module)
        likely = islice(_fewest_first({name: choices[name] for name in choices if name not in unread}), _MOST_TRIES)
        others = (change for change in _fewest_first(choices) if change.keys() & unread) if unread & old.keys() else ()
        for change in chain(likely, islice(others, _MOST_TRIES)):
            _set(module, old | change)
            right.clear()
            with Watch(lambda tensor: right.append(self._reference.has(tensor))):
                if attempt():
                    return
            progress.append((sum(right), change))
        _set(module, old | max(progress, key=lambda entry: entry[0])[1])

    def _choices(self, path: str, module: nn.Module, inputs: list[Tensor]) -> dict[str, list]:
        resized = [
            pair
            for shape, tensor in zip(self._dense_inputs.get(path, ()), inputs, strict=False)
            for pair in zip(shape, tensor.shape, strict=False)
        ]
        resized = [*self._resized_below(path), *resized]
        resized = [(old, new) for old, new in dict.fromkeys(resized) if old != new and min(old, new) > 0]
        choices = {name: _new_values(value, resized) for name, value in _own_sizes(module).items()}
        for name, width in self._dense_widths.items():
            if _below(name, path):
                knob = f"{name.removeprefix(path).lstrip('.')}.zeros_width"
                choices[knob] = [*(new for old, new in resized if old == width), width]
        return {name: values for name, values in choices.items() if values}

    def _is_right(self, tensor: Tensor) -> bool:
        """Zeros are what a dropped branch gives, and the graph does not have that branch."""
        return not tensor.any() or self._reference.has(tensor)


def _below(name: str, path: str) -> bool:
    return name.startswith(f"{path}.") or not path


def _set(module: nn.Module, values: dict[str, Any]) -> None:
    for name, value in values.items():
        assign(module, name, value)


def _fewest_first(choices: dict[str, list]) -> Iterator[dict[str, Any]]:
    for count in range(len(choices) + 1):
        for names in combinations(choices, count):
            for values in product(*(choices[name] for name in names)):
                yield dict(zip(names, values, strict=True))


def _new_values(value: Any, resized: Resized) -> list:
    """A size that was resized takes the new one. A factor or a multiple of one changes in proportion."""
    if not isinstance(value, int):
        each = ([*_new_values(size, resized), size] for size in value)
        return [type(value)(sizes) for sizes in islice(product(*each), _MOST_TRIES) if sizes != tuple(value)]
    related = [(old, new) for old, new in resized if value > 1 and (old % value == 0 or value % old == 0)]
    related.sort(key=lambda pair: pair[0] != value)
    return list(dict.fromkeys(value * new // old for old, new in related if value * new % old == 0))


def is_size(value: Any) -> bool:
    return type(value) is int or (type(value) in (tuple, list) and all(type(size) is int for size in value))


def sizes_of(module: nn.Module) -> dict[str, Any]:
    """By name. With those that its code reads from an object of settings, such as `config.num_heads`."""
    kind: type = type(module)
    names, found = _names_read(kind), dict(vars(module))
    for holder in sorted(names & found.keys()):
        settings = getattr(found[holder], "__dict__", {})
        found |= {f"{holder}.{name}": settings[name] for name in sorted(names & settings.keys())}
    return {name: value for name, value in found.items() if is_size(value)}


def _own_sizes(module: nn.Module) -> dict[str, Any]:
    """Nothing for a layer whose code is all torch's, since its sizes follow from its tensors."""
    kind: type = type(module)
    return sizes_of(module) if _names_read(kind) else {}


def _unread_sizes(module: nn.Module) -> set[str]:
    kind: type = type(module)
    return {name for name in _own_sizes(module) if name.partition(".")[0] not in _names_read(kind)}


@cache
def _names_read(kind: type) -> set[str]:
    """The names in `forward` and the methods that it calls, where those are not torch's own."""
    names, pending = set[str](), ["forward"]
    while pending:
        name = pending.pop()
        for owner in (owner for owner in kind.__mro__ if not owner.__module__.startswith("torch.")):
            member: Any = vars(owner).get(name)
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            found = _names_in(code) - names if code else set()
            names |= found
            pending += found
    return names


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
