"""Arrays in .npy, .npz and safetensors files."""
