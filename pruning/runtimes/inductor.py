"""Compiled torch: a package from AOTInductor, which `torch._inductor.aoti_load_package` loads."""

from __future__ import annotations

import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prunery.errors import InputError, PruneryError
from pruning.runtimes import autocast
from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from pruning.graph.network import Signature


class Inductor(Runtime):
    name = "inductor"
    shipped = "model.inductor.pt2"
    dtypes = ("float32", "float16", "bfloat16")
    builds_slowly = True

    @classmethod
    def missing(cls) -> str | None:
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
        return None if any(map(shutil.which, compilers)) else "Install a C++ compiler, such as g++."

    def build(self, source: Source, folder: Path) -> None:
        import torch._inductor
        from torch.export.passes import move_to_device_pass
        from torch.utils.cpp_extension import CUDA_HOME

        from prunery._export import first_lines
        from pruning.archive.writer import export_network
        from pruning.input_checks import checking_inputs
        from pruning.timing.clock import quiet

        if self.device != "cpu" and CUDA_HOME is None:
            detail = "Inductor needs the CUDA toolkit to compile for a GPU, and this worker has none."
            raise InputError("no_cuda", detail, "Install it and set CUDA_HOME, or choose another runtime.")
        program = export_network(source.network)
        program = program if self.device == "cpu" else move_to_device_pass(program, self.device)
        # Freezing folds batch norms and packs the weights. The kernels are written for the threads now in use.
        with (
            quiet(self.threads),
            torch.no_grad(),
            autocast.computing_in(self),
            checking_inputs(source.network.signature.original or source.network.signature),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                torch._inductor.aoti_compile_and_package(
                    program, package_path=str(folder / self.shipped), inductor_configs={"freezing": True}
                )
            except RuntimeError as error:
                detail = f"Inductor cannot compile the model: {first_lines(error)}"
                raise PruneryError("inductor_unsupported", detail, "Choose another runtime.") from error

    def load(self, folder: Path, signature: Signature) -> Artifact:
        import torch._inductor

        from pruning.archive.writer import flat_callable

        # The file may have been built on another worker's card.
        index = -1 if self.device == "cpu" else torch.device(self.device).index or 0
        loaded = torch._inductor.aoti_load_package(str(folder / self.shipped), device_index=index)
        model = flat_callable(loaded, signature)
        # Otherwise the package's own copy would be timed.
        return Artifact(
            lambda inputs: partial(model, *(tensor.to(self.device).contiguous() for tensor in inputs)),
            partial(autocast.in_own_types, signature),
        )

    def tf32(self) -> list[str]:
        return autocast.tf32_layers(self)
