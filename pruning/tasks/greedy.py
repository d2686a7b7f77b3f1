"""Greedy decoding with a model that has no cache, such as model.pt2 or model.onnx.

One pass for each token would be slow. So each pass also checks a guess at the tokens that follow, as speculative
decoding does. The guess is looked up in a draft. It changes only the number of passes, never the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pruning.data.preprocessing import Decoding
from pruning.graph.network import Network

Model = Callable[..., list[Tensor]]
Step = Callable[[list[int]], Tensor]
"""From the tokens so far to the logits at each of them."""
_GUESSED_TOKENS = 16
"""More finish a row that follows its draft in fewer passes, and make each pass dearer."""
_LONGEST_MATCH = 3


def decode(
    step: Step, rules: Decoding, tokens: list[int], logits: Tensor, draft: Sequence[int], most: int
) -> list[int]:
    """The opening and the text, without the token that ends it. `logits` are those of a first guess, `tokens`."""
    done = tokens[:1]
    while True:
        for place in range(len(done), len(tokens) + 1):
            token = _choose(logits[place - 1], place, rules)
            if token in rules.end and place >= len(rules.opening):
                return done
            done.append(token)
            if len(done) >= most:
                return done
            if tokens[place : place + 1] != [token]:
                break
        tokens = [*done, *_guess(done, draft)][: max(most - 1, 2)]
        logits = step(tokens)


def _choose(logits: Tensor, place: int, rules: Decoding) -> int:
    if place < len(rules.opening):
        return rules.opening[place][int(logits[rules.opening[place]].argmax())]
    logits = logits.clone()
    logits[rules.suppressed + (rules.suppressed_first if place == len(rules.opening) else [])] = -torch.inf
    return int(logits.argmax())


def _guess(done: list[int], draft: Sequence[int]) -> list[int]:
    """What followed the latest tokens in the draft, or in the text itself if that goes round in circles."""
    for count in range(min(_LONGEST_MATCH, len(done)), 0, -1):
        if places := _ends_of(done[-count:], draft):
            place = min(places, key=lambda at: abs(at - len(done)))
            return list(draft[place : place + _GUESSED_TOKENS])
        if places := _ends_of(done[-count:], done[:-1]):
            return (done[places[-1] :] * _GUESSED_TOKENS)[:_GUESSED_TOKENS]
    return list(draft[len(done) : len(done) + _GUESSED_TOKENS])


def _ends_of(part: list[int], tokens: Sequence[int]) -> list[int]:
    return [end for end in range(len(part), len(tokens) + 1) if list(tokens[end - len(part) : end]) == part]


class Steps:
    """Runs a model on one row at a time. Of a network, the encoder runs only in a row's first step."""

    def __init__(self, model: Model, output: int) -> None:
        self._model, self._output = model, output
        self._encoder = _before_the_decoder(model.graph) if isinstance(model, Network) else set()
        self._tensors = model.tensors if isinstance(model, Network) else {}

    def of_row(self, source: Sequence[Tensor]) -> Step:
        encoded: dict[fx.Node, Any] = {}

        def step(tokens: list[int]) -> Tensor:
            inputs = (*(tensor.clone() for tensor in source), torch.tensor([tokens], device=source[0].device))
            outputs = self._run(inputs, encoded) if self._encoder else self._model(*inputs)
            return outputs[self._output][0]

        return step

    def _run(self, inputs: Sequence[Tensor], encoded: dict[fx.Node, Any]) -> list[Tensor]:
        assert isinstance(self._model, Network)
        graph, given = self._model.graph, iter(inputs)
        values, skipped = dict(encoded), self._encoder if encoded else set()
        for node in graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._tensors[node.target]
            elif node.op == "call_function" and node not in skipped:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
                if node in self._encoder and not self._encoder.issuperset(node.users):
                    encoded[node] = values[node]
        outputs: Any = fx.map_arg(graph.output_node().args[0], values.__getitem__)
        return list(outputs)


def _before_the_decoder(graph: fx.Graph) -> set[fx.Node]:
    """The calls that do not depend on the last input, other than on its batch size. Empty if they cannot be reused."""
    tokens = [node for node in graph.nodes if node.op == "placeholder"][-1]
    later = {tokens}
    for node in graph.nodes:
        is_batch_size = node.target is torch.ops.aten.sym_size.int and node.args == (tokens, 0)
        if node.op == "output" or (not is_batch_size and not later.isdisjoint(node.all_input_nodes)):
            later.add(node)
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False) and node.args[0] not in later:
                return set()
    return {node for node in graph.nodes if node.op == "call_function" and node not in later}
