"""Each other way to run a module, as a function from a module and its input to a callable."""

import functools
import tempfile
from pathlib import Path

import torch
from functorch.compile import aot_module, nop

import aotmod


def torchscript(module, x):
    return torch.jit.freeze(torch.jit.trace(module.eval(), x))


def aotinductor(module, x):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.pt2"))
        torch._inductor.aoti_compile_and_package(torch.export.export(module, (x,)), package_path=path)
        return torch._inductor.aoti_load_package(path)


def onnx_runtime(module, x):
    """It gets its input as a NumPy array made beforehand, so it pays for no conversion."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = torch.get_num_threads()
    model = torch.onnx.export(module.eval(), (x,), dynamo=True, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda _: session.run(None, feed)


def openvino(module, x):
    """It computes in float32, where by default it would choose bfloat16."""
    import openvino

    core, model = openvino.Core(), torch.onnx.export(module.eval(), (x,), dynamo=True, verbose=False).model_proto
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", options | {"ENABLE_CPU_PINNING": False}
    )
    request, feed = compiled.create_infer_request(), [x.numpy()]
    return lambda _: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


TRAINABLE = {
    "eager": lambda module, x: module,
    "aotmod": lambda module, x: aotmod.compile(module, strict=True),
    "torch.compile": lambda module, x: torch.compile(module, dynamic=False),
    "aot_module": lambda module, x: aot_module(module, nop),
}
ALL = {**TRAINABLE, "TorchScript": torchscript, "AOTInductor": aotinductor, "ONNX Runtime": onnx_runtime}


def calls(module, x, names=ALL):
    return {name: functools.partial({**ALL, "OpenVINO": openvino}[name](module, x), x) for name in names}
