"""Writes a model as ONNX, and checks in ONNX Runtime that it computes what torch does."""

import logging
import warnings
from pathlib import Path

import onnxruntime
import onnxscript  # noqa: F401 (torch's exporter needs it, and would say so less plainly)
import torch
from torch import nn

from imagenet18.errors import Error
from imagenet18.formats.files import replacing

_TOLERANCE = 1e-3  # of the largest logit


@torch.no_grad()
def write_onnx(model: nn.Module, size: int, path: Path) -> None:
    """The input `images` is N x 3 x size x size, for any N. The output is `logits`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model = model.to(memory_format=torch.contiguous_format)
    images = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (images[:2],),  # a batch of one would be taken for a constant
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Error(f"torch cannot export this model to ONNX: {cause}", "export a .pth") from error
    assert program
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images):
        expected = model(batch)
        (found,) = session.run(None, {"images": batch.numpy()})
        off = (torch.from_numpy(found) - expected).abs().max()
        allowed = _TOLERANCE * max(1, expected.abs().max())
        if not off <= allowed:  # also if it is NaN
            raise Error(f"ONNX Runtime's logits differ from torch's by {off:.3g}", "export a .pth")
    with replacing(path) as tmp:
        tmp.write_bytes(content)
