"""ONNX's protobuf classes, loaded without the `onnx` package.

`import onnx` registers a dozen dtypes with NumPy, which takes several times as long as a count.
"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as messages
else:
    # The module name and protobuf's descriptor pool are shared with onnx, and so are the classes.
    _file = Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")
    _spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", _file)
    messages = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(messages)

__all__ = ["messages"]
