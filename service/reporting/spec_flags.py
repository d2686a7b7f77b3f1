"""Which flag of `prunery run` sets which field of a job spec. The CLI parses them, and the job form prints them."""

# From the name of the flag's parameter to the dotted path of its field.
SPEC_FIELDS = {
    **{name: name for name in ("precision", "seed", "fine_tune", "name", "device", "timed_on")},
    **{name: f"goal.{name}" for name in ("speedup", "latency_ms", "macs", "params", "size_mb", "max_drop")},
    **{name: f"budget.{name}" for name in ("trials", "minutes")},
    **{name: f"latency.{name}" for name in ("runtime", "dtype", "batch", "threads")},
    "latency_device": "latency.device",
    **{name: f"cuts.{name}" for name in ("sparsity", "criterion", "keep", "max_ratio", "alignment", "depth")},
    **{name: f"cuts.{name}" for name in ("keep_code", "rescale", "factorise", "trim_vocabulary", "stock")},
    "keep_operator": "cuts.keep_operators",
    **{name: f"data.{name}" for name in ("task", "output", "classes", "label_map", "size", "resize", "mean", "std")},
    **{name: f"data.{name}" for name in ("label_column", "max_length", "prefix", "box_format")},
    **{name: f"data.{name}" for name in ("delimiter", "header", "skip_rows", "decimal", "sheet", "encoding")},
    "input_range": "data.input_range",
    "pixel_range": "data.pixel_range",
    "input_column": "data.input_columns",
}
