"""Store runs as steps, plans as the choices of modifiers, and the request that an idempotency key stands for"""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

Json = dict[str, Any]
_TRAINED_NORMS = {"rate": 1.2, "train_norms": True, "features": 50, "labels": 0}
_FROZEN_NORMS = {"rate": 0.08, "features": 6, "labels": 0}
_PARAMS = {"depth": "drop", "scale": "rescale"}
_UPLOADS = ("model", "dataset", "validation", "test")


def upgrade() -> None:
    op.alter_column("tasks", "order", new_column_name="step")
    op.alter_column("jobs", "request_sha256", new_column_name="request")
    for (job_id,) in _execute("SELECT id FROM jobs").all():
        job = _execute("SELECT * FROM jobs WHERE id = :id", id=job_id).mappings().one()
        spec, preparation = json.loads(job["spec"]), json.loads(job["preparation"] or "null")
        if preparation:
            old = _OldJob(preparation["space"], spec)
            spec |= old.upgrade_runs(job_id)
            _store("jobs", "id = :id", {"preparation": preparation | {"space": old.space()}}, id=job_id)
        given = {name: job[f"{name}_id"] for name in _UPLOADS} | {name: job[name] for name in ("device", "timed_on")}
        _store("jobs", "id = :id", {"request": spec | given}, id=job_id)


class _OldJob:
    def __init__(self, space: Json, spec: Json) -> None:
        self._space, self._scales = space, space.get("scales", [])[::-1]
        self._modifier = "zero" if spec["cuts"]["sparsity"] == "unstructured" else "narrow"
        self._widths = {dimension["name"]: dimension["options"][-1] for dimension in space["dimensions"]}
        self._branches = [branch["name"] for branch in space["branches"]]
        is_light = space["effort"]["training_batch"] >= 32
        has_norms = space.get("training", {}).get("norms")
        self._recipe = (_TRAINED_NORMS if is_light else _FROZEN_NORMS) if has_norms else {"rate": 0.02}

    def space(self) -> Json:
        old = self._space
        kept = ("cost", "graph_size_shares", "call_overhead_ms", "effort", "verify_seconds", "step_seconds", "unproven")
        return {name: old[name] for name in kept if name in old} | {
            "choices": (choices := self._choices()),
            "costs": self._costs({f"{each['modifier']} {each['name']}": each["options"][-1] for each in choices}),
            "recipe": self._recipe,
            "int8_alone": old.get("int8_alone") and _scheme(old["int8_alone"]),
            "schemes": [
                {"scheme": _scheme(option.pop("precision", None)), "harm": option.pop("damage", 0), **option}
                for option in old.get("precisions", [{}])
            ],
            "timings": [{"plan": self._timed_plan(timed), "share": timed["share"]} for timed in old["timings"]],
        }

    def upgrade_runs(self, job_id: str) -> Json:
        """And its trials. Returns the budget that the job was submitted with, if it has changed since."""
        query = "SELECT id, step, outcome FROM tasks WHERE job_id = :job AND run IS NOT NULL ORDER BY run"
        outcomes, first_runs, plans, submitted = {}, {}, {}, {}
        for task_id, order, outcome in _execute(query, job=job_id).all():
            order, outcome = json.loads(order), json.loads(outcome or "null")
            submitted = submitted or {"budget": dict(zip(("trials", "minutes"), order["notes"]["budget"], strict=True))}
            outcomes[order["index"]], first = outcome, first_runs.setdefault(order["trial"], order["index"])
            if outcome and order["rung"] and not outcome.get("slice"):
                end = (outcome.get("curve") or [{"step": 0, "seconds": 0}])[-1]
                trained = {"steps": end["step"], "seconds": end["seconds"]}
                outcome["slice"] = {"trained": trained, "is_last": True, "is_scored": True}
            step = self._step(order, outcomes[first if order["previous"] is None else order["previous"]])
            plans[order["trial"]] = step["plan"]
            _store("tasks", "id = :id", {"step": step, "outcome": outcome}, id=task_id)
        for number, figures, detail in _execute(
            "SELECT number, figures, detail FROM trials WHERE job_id = :job", job=job_id
        ).all():
            figures, detail = json.loads(figures), json.loads(detail) | {"choices": plans[number]["choices"]}
            for entry in (figures, *figures["results"]):
                entry["fine_tuned"] = entry.pop("rung") > 0
            figures["fine_tuned"] &= figures["run"] is not None
            place = {"job": job_id, "number": number}
            _store("trials", "job_id = :job AND number = :number", {"figures": figures, "detail": detail}, **place)
        return submitted

    def _step(self, order: Json, start: Json | None) -> Json:
        notes = order["notes"]
        step = {
            "index": order["index"],
            "trial": order["trial"],
            "plan": self._plan(order),
            "source": order["previous"],
            # A brief fine-tune counts as an earlier round's, so that an unfinished job still gets its long one.
            "round": {"budget": [0, 0] if order["rung"] == 1 else notes["budget"], "start": notes["start"]},
            "clock": notes.get("clock", 0),
        }
        if not order["rung"]:
            params = {self._param(name): value for name, value in notes.get("params", {}).items()}
            rest = {"origin": order["origin"], "rivals": notes.get("rivals", []), "predicted": notes.get("timing")}
            return step | {"kind": "cut", "params": params, **rest}
        earlier = notes.get("earlier") or (start or {}) | {"divergence": notes["divergence"], "curve": []}
        return step | {
            "kind": "train",
            "recipe": order.get("training") or self._recipe,
            "slice": order.get("slice") or {"first": order["index"]},
            "seconds": order["seconds"],
            "steps": order["steps"],
            "earlier": earlier | {"timing": notes["timing"], "size_mb": notes.get("size_mb")},
        }

    def _param(self, name: str) -> str:
        kind, space, rest = name.partition(" ")
        return (_PARAMS | {"group": self._modifier, "branch": "drop"}).get(kind, kind) + space + rest

    def _plan(self, old: Json) -> Json:
        choices = {
            self._modifier: {name: width for name, width in old["widths"].items() if width < self._widths[name]},
            "drop": dict.fromkeys(old["dropped"], 0),
            "rescale": {"images": old["scale"]} if old.get("scale", 1) != 1 else {},
        }
        return {"choices": {name: own for name, own in choices.items() if own}, "scheme": _scheme(old.get("precision"))}

    def _timed_plan(self, timed: Json) -> Json:
        dropped = [name for name, goes in zip(self._branches, timed["dropped"], strict=True) if goes]
        return self._plan(timed | {"widths": dict(zip(self._widths, timed["widths"], strict=True)), "dropped": dropped})

    def _choices(self) -> list[Json]:
        choices = [
            {
                "modifier": self._modifier,
                "name": dimension["name"],
                "options": dimension["options"],
                "harm": dimension["damage"],
                "is_width": True,
                "is_shared": dimension["shared"],
                "within": [f"drop {self._branches[at]}" for at in dimension["branches"]],
            }
            for dimension in self._space["dimensions"]
        ]
        for branch in self._space["branches"]:
            choices.append(
                {"modifier": "drop", "name": branch["name"], "options": [0, 1], "harm": [branch["damage"], 0]}
            )
        if self._scales:
            options, harm = ([scale[name] for scale in self._scales] for name in ("scale", "damage"))
            images = {"modifier": "rescale", "name": "images", "is_global": True}
            choices.append(images | {"options": [*options, 1], "harm": [*harm, 0]})
        return choices

    def _costs(self, dense: Json) -> Json:
        """Each scale had a table of its own. Its terms now stand beside the others, and count only at that scale."""
        keys, sizes, terms = list(dense), [], []
        factors = [{"choice": f"drop {name}", "options": [0, 1], "factors": [0, 1]} for name in self._branches]
        tables = [*self._scales, {"scale": 1, "costs": self._space["costs"]}]
        for table in tables:
            own_scale = [len(factors)] * bool(self._scales)
            for term in table["costs"]["terms"]:
                of, by = [len(sizes) + at for at in term["sizes"]], term["branches"] + own_scale
                terms.append({"kind": term["kind"], "constant": term["constant"], "sizes": of, "factors": by})
            for size in table["costs"]["sizes"]:
                sizes.append({"locked": size["locked"], "per_unit": [[keys[at], n] for at, n in size["per_unit"]]})
            if self._scales:
                options, is_own = [other["scale"] for other in tables], [int(other is table) for other in tables]
                factors.append({"choice": "rescale images", "options": options, "factors": is_own})
        return {"dense": dense, "sizes": sizes, "factors": factors, "terms": terms}


def _scheme(precision: Json | None) -> Json:
    if not precision or precision["method"] == "float":
        return {}
    return {"weights": "int8", "activations": precision["method"], "float_layers": precision["float_layers"]}


def _execute(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _store(table: str, where: str, columns: Json, **place: Any) -> None:
    texts = {name: None if value is None else json.dumps(value) for name, value in columns.items()}
    _execute(f"UPDATE {table} SET {', '.join(f'{name} = :{name}' for name in texts)} WHERE {where}", **texts, **place)
