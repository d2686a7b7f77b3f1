"""The flags that several commands share, and the many of `run`. A flag that is left out is None."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pruning.runtimes import runtime_names


def _in_panel(panel: str | None) -> Any:
    def option(text: str, *names: str, metavar: str | None = None, **settings: Any) -> Any:
        return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **settings)

    return option


_main, _goal, _time, _cut, _data = map(
    _in_panel, (None, "Goal and budget", "Runtime and latency", "What to cut", "Data")
)
Text = str | None
Texts = list[str] | None

_MODEL_HELP = "A .pt2 file, a library's folder, file.py:factory, yolo:FILE.pt, timm:NAME, hf:NAME or torchvision:NAME."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
InputShape = Annotated[Text, _main("One sample's shape, if the factory returns only a model.", metavar="C,H,W")]
Out = Annotated[Path, _main("The folder for the result.", metavar="DIR")]
Overwrite = Annotated[bool, _main("Replace an earlier result's files in --out, and no others.", "--overwrite")]
Json = Annotated[bool, _main("Print the result as JSON.", "--json")]
Server = Annotated[Text, _main("Use this server (PRUNERY_SERVER), with the token in PRUNERY_TOKEN.", metavar="URL")]
Home = Annotated[Path | None, _main("The folder that holds jobs (PRUNERY_HOME). Default: ~/.prunery.", metavar="DIR")]
Spec = Annotated[Path | None, _main("A job spec in JSON or YAML. Flags override it.", metavar="FILE")]
Name = Annotated[Text, _main("The job's name. Default: the model's.")]
Device = Annotated[Text, _main("The workers that may take the job: cpu, cuda, or part of their hardware's name.")]

Speedup = Annotated[float | None, _goal("The measured speed-up to reach, such as 2.")]
LatencyMs = Annotated[float | None, _goal("The most milliseconds that one call may take, in place of --speedup.")]
SizeMb = Annotated[float | None, _goal("The most megabytes that the shipped file may take, beside any other goal.")]
Macs = Annotated[float | None, _goal("The share of MACs to keep, such as 0.5.")]
Params = Annotated[float | None, _goal("The share of parameters to keep.")]
MaxDrop = Annotated[float | None, _goal("The most to lose: points of accuracy, or percent of perplexity or error.")]
Trials = Annotated[int | None, _goal("Stop after this many trials.")]
Minutes = Annotated[float | None, _goal("Stop after this long. Default: 10, unless --trials is given.")]
Seed = Annotated[int | None, _goal("Default: 0.")]
FineTune = Annotated[
    bool | None, _goal("Without it, candidates are only cut and repaired.", "--fine-tune/--no-fine-tune")
]

Runtime = Annotated[
    Text, _time(f"Where the model will run: {', '.join(runtime_names())}. Default: torch.", metavar="NAME")
]
Precision = Annotated[
    Text,
    _time(
        "float (the default), int8, or auto, which decides layer by layer. "
        "int8 and auto mean onnxruntime unless --runtime is given.",
        metavar="KIND",
    ),
]
LatencyDevice = Annotated[Text, _time("Default: cpu.", metavar="cpu|cuda")]
Dtype = Annotated[Text, _time("float32 (the default), float16 or bfloat16: what both models run in.", metavar="NAME")]
TimedOn = Annotated[Text, _time("A connected device's name, or the workers that measure latency.", metavar="NAME")]
Batch = Annotated[int | None, _time("Default: 1.")]
Threads = Annotated[int | None, _time("Default: 1.")]

Sparsity = Annotated[Text, _cut("structured (the default), or unstructured, which is no faster.", metavar="KIND")]
Criterion = Annotated[Text, _cut("How units are ranked: reconstruction, l1, l2 or fpgm.", metavar="NAME")]
Keep = Annotated[Texts, _cut("Leave the outputs of these layers whole. Repeatable.", metavar="PATTERN")]
KeepOperator = Annotated[Texts, _cut("Leave this operator's outputs whole. Repeatable.", metavar="NAME")]
MaxRatio = Annotated[Texts, _cut("Remove at most this share of these layers. Repeatable.", metavar="PATTERN=R")]
Alignment = Annotated[int | None, _cut("Make widths multiples of this.")]
Depth = Annotated[bool | None, _cut("Whether residual branches may be dropped whole.", "--depth/--no-depth")]
KeepCode = Annotated[bool | None, _cut("Make only cuts that need no change to forward().", "--keep-code")]
Stock = Annotated[bool | None, _cut("Keep to shapes that plain from_pretrained loads.", "--stock")]
Rescale = Annotated[bool | None, _cut("Let the model shrink its images. Its inputs stay as they were.", "--rescale")]
Factorise = Annotated[bool | None, _cut("Let a layer become two thinner ones.", "--factorise")]
TrimVocabulary = Annotated[
    bool | None,
    _cut("Drop the tokens that the data's languages do not need. Rewrites tokenizer.json.", "--trim-vocabulary"),
]

Data = Annotated[Path, _main("A file or folder to repair and fine-tune on.", metavar="PATH")]
Val = Annotated[Path | None, _main("Data that ranks the candidates. Default: split off.", metavar="PATH")]
Test = Annotated[Path | None, _main("Data that verifies the winner. Default: split off.", metavar="PATH")]
Task = Annotated[Text, _data("What the model does. Default: inferred.", metavar="NAME")]
Output = Annotated[Text, _data("The output that holds the prediction.", metavar="NAME")]
Classes = Annotated[Text, _data("With present, only the classes in the data count.", metavar="all|present")]
LabelMap = Annotated[Texts, _data("A label's class number, or a JSON or YAML file of them.", metavar="LABEL=N")]
Size = Annotated[Text, _data("The size that images are brought to.", metavar="N|H,W")]
Resize = Annotated[Text, _data("How: crop, stretch, pad or shortest.", metavar="NAME")]
InputRange = Annotated[Text, _data("Black and white for the model, such as 0,255. Default: found.", metavar="LOW,HIGH")]
Mean = Annotated[Text, _data("Subtracted from pixels scaled to 0-1, or to --input-range.", metavar="R,G,B")]
Std = Annotated[Text, _data("Pixels are then divided by this.", metavar="R,G,B")]
InputColumn = Annotated[Texts, _data("A table's text or feature column. Repeatable.", metavar="NAME")]
LabelColumn = Annotated[Text, _data("A table's column of labels.", metavar="NAME")]
Delimiter = Annotated[Text, _data("The character between a CSV's cells, or tab.", metavar="CHAR")]
Header = Annotated[bool | None, _data("Whether a table's first row names its columns.", "--header/--no-header")]
SkipRows = Annotated[int | None, _data("The lines above a table, such as a title.")]
Decimal = Annotated[Text, _data("The decimal mark in a table's numbers.", metavar=".|,")]
Sheet = Annotated[Text, _data("The sheet of an .xlsx file.", metavar="NAME")]
Encoding = Annotated[Text, _data("The encoding of tables and text, such as cp1250.", metavar="NAME")]
PixelRange = Annotated[Text, _data("Black and white in images of more than 8 bits.", metavar="LOW,HIGH")]
MaxLength = Annotated[int | None, _data("The most tokens in a row.")]
Prefix = Annotated[
    Text, _data("Put before each text that an encoder-decoder reads, such as summarize:", metavar="TEXT")
]
BoxFormat = Annotated[Text, _data("yolov5, yolov8, xyxy, detr or detr-sigmoid. Default: inferred.", metavar="NAME")]
