from search.records import Trial


def trial_of(spec, preparation, runs):
    last = runs[-1]
    plan = last.order.model_dump(include={"rung", "origin", "ratios", "widths", "dropped"})
    done = [run for run in runs if run.outcome]
    if not done:
        return Trial(number=last.order.trial, status=last.status, error=last.error, **plan)
    outcome, timing = done[-1].outcome, done[0].outcome.timing
    return Trial(
        number=last.order.trial,
        status="running" if last.status in ("queued", "running") else "succeeded",
        run=done[-1].order.index,
        latency_ms=timing.latency_ms,
        speedup=timing.speedup,
        timing=timing,
        goal_met=_meets(spec, preparation, outcome),
        seconds=sum(run.outcome.seconds for run in done),
        **outcome.model_dump(include={"metric", "drop", "divergence", "macs", "params"}),
        **plan,
    )


def best_run(spec, preparation, runs):
    with_files = [run for run in runs if run.outcome and run.outcome.has_files]
    best = max(with_files, key=lambda run: (_meets(spec, preparation, run.outcome), run.outcome.metric), default=None)
    return best and best.order.index


def front(spec, preparation, trials):
    numbers, best = [], float("-inf")
    for trial in sorted((trial for trial in trials if trial.run is not None), key=lambda t: (t.macs, -t.metric)):
        if trial.metric > best:
            numbers, best = [*numbers, trial.number], trial.metric
    return numbers


def worth_keeping(spec, preparation, runs):
    numbers = {run.order.trial for run in runs}
    trials = [trial_of(spec, preparation, [run for run in runs if run.order.trial == number]) for number in numbers]
    on_front = front(spec, preparation, trials)
    return {trial.run for trial in trials if trial.number in on_front}


def _meets(spec, preparation, outcome):
    return outcome.macs <= (spec.goal.macs or 1) * preparation.dense.macs
