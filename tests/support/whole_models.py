"""Ways to run a whole model, for the tests of several tools."""

import copy

import pytest
import torch
from torch import nn

import whiten


def one_training_batch(model, *inputs):
    """The output of a copy in training, with no dropout and no step of SWBN's matrix."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, whiten.SWBN):
            module.alpha = 0.0
        if isinstance(module, nn.Dropout):
            module.eval()
    return model(*inputs)


def in_onnxruntime(serialised):
    session = pytest.importorskip("onnxruntime").InferenceSession(serialised)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def onnx_by_dynamo(model, x):
    pytest.importorskip("onnxscript")
    options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "dynamo": True, "verbose": False}
    return in_onnxruntime(torch.onnx.export(model, (x,), **options).model_proto.SerializeToString())
