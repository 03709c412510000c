import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from attention_dispatch import registry
from attention_dispatch.backends import hub
from attention_dispatch.request import Request
from tests.backends.stand_ins import LIBRARIES, core, streams

_ALL_MODULES = {name for modules in LIBRARIES.values() for name in modules}


@pytest.fixture
def stand_in(monkeypatch):
    """Call it to put a library in place of all the real ones, and make the CPU pass for a GPU."""

    def install(library, capability=(9, 0)):
        for name in _ALL_MODULES:
            monkeypatch.setitem(sys.modules, name, None)
        for name, attributes in LIBRARIES[library].items():
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(attributes, __spec__=ModuleSpec(name, None), __path__=[])
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
        monkeypatch.setattr(Request, "capability", property(lambda request: capability))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        for name, function in streams.TORCH_CUDA.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.Tensor, "record_stream", streams.record_stream, raising=False)
        _forget()

    yield install
    _forget()


def _forget():
    registry.forget()
    hub._load.cache_clear()
    hub._misfit.cache_clear()
    core.calls.clear()
