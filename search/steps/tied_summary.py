"""A model's summary in the search's own terms, where one dimension stands for the groups of several layers."""

from collections import Counter

import numpy as np

from pruning.cutters.base import Cutter
from search.records import GroupSummary, ModelSummary


def with_ties(summary: ModelSummary, cutter: Cutter) -> ModelSummary:
    ties = {group: dimension.name for dimension in cutter.dimensions for group in dimension.groups}
    if not ties:
        return summary
    tied, groups = summary.model_copy(deep=True), {group.name: group for group in summary.groups}
    tied.groups = [
        GroupSummary(
            name=dimension.name,
            width=dimension.width,
            layers=list(dimension.layers),
            macs=sum(groups[name].macs for name in dimension.groups),
            params=sum(groups[name].params for name in dimension.groups),
            time_ms=sum(groups[name].time_ms or 0 for name in dimension.groups),
        )
        for dimension in cutter.dimensions
    ]
    for layer in tied.layers:
        layer.groups = dict(sum((Counter({ties[name]: n}) for name, n in layer.groups.items()), Counter[str]()))
    for branch in tied.branches:
        branch.groups = []
    smallest = np.array([min(entry.allowed or [entry.least]) for entry in cutter.dimensions]), ~cutter.costs.dense[1]
    tied.least_macs = round(float(cutter.costs.macs(*smallest)))
    tied.least_params = round(float(cutter.costs.params(*smallest)))
    return tied
