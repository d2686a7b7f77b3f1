"""A result's pretrained/ folder travels as one zip file."""

PRETRAINED, PRETRAINED_ZIP = "pretrained", "pretrained.zip"
