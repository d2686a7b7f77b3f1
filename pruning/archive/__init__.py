"""Reading and writing model files: `.pt2` archives and ONNX."""
