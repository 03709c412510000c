"""When a private name of another library has gone, results stay right, with at most one warning."""

import ast
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch.nn.functional as F

from attention_dispatch import attention_provider, install, record, uninstall
from attention_dispatch.compat import probing
from attention_dispatch.scope import checkpointing
from tests import reference
from tests.paths import ROOT
from tests.probes import qkv, run_python

PACKAGE = ROOT / "attention_dispatch"


def run_without(*names):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.compat.without_a_name", *names]
    # A fork has no threads.
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return dict(zip(names, map(json.loads, printed.splitlines()), strict=True))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_probed_name_of_torch_may_go():
    whole = run_without("nothing")["nothing"]
    assert (whole["provider"], whole["warnings"]) == ("triton", [])
    assert len(whole["asked"]) > 30
    for name, outcome in run_without(*whole["asked"]).items():
        assert len(outcome["warnings"]) <= 1 and all(name.replace(":", ".") in x for x in outcome["warnings"])
        assert outcome["provider"] == "triton" or outcome["warnings"], name


def private_names(source):
    """Private attributes and imports, of a path that starts at torch or triton."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, (ast.Attribute, ast.alias)) else []
        yield from (path for path in paths if re.fullmatch(r"(torch|triton)(\.\w+)*\._[^\W_][\w.]*", path))


def test_private_names_stand_only_where_they_may_go():
    assert len(set(private_names("import torch._a; from torch._b import c; torch.d._e(); torch.__f__"))) == 3
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(private_names(path.read_text(encoding="utf-8")))
    }
    # The tests below remove theirs.
    assert users == {
        "compat/gluon_names.py",
        "integrations/fast_path.py",
        "integrations/patching.py",
    }


@pytest.fixture(autouse=True)
def unwarned():
    probing._warned.clear()


@pytest.mark.parametrize(
    "path",
    [
        "torch.jit._builtins:_register_builtin",
        "torch.jit._builtins:_get_builtin_table",
        "torch.backends.mha:_is_fastpath_enabled",
        "torch.utils.checkpoint:_CheckpointFrame",
        "torch._dynamo.trace_rules:torch_non_c_binding_in_graph_functions",
        "torch._dynamo.trace_rules:get_torch_obj_rule_map",
        "diffusers.models.attention_dispatch:_AttentionBackendRegistry",
        "diffusers.models.attention_dispatch:_AttentionBackendRegistry._backends",
        "diffusers.models.attention_dispatch:_AttentionBackendRegistry._constraints",
        "diffusers.models.attention_dispatch:_AttentionBackendRegistry._supported_arg_names",
        "transformers.modeling_utils:AttentionInterface._global_mapping",
    ],
)
def test_install_goes_on_without(path):
    module, _, attributes = path.partition(":")
    *owners, name = attributes.split(".")
    owner = pytest.importorskip(module)
    for attribute in owners:
        owner = getattr(owner, attribute)
    uninstall()
    checkpointing._open_blocks.clear()  # Other tests leave generators in the middle of a block.
    checkpointing.release()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match=name) as caught:
        for holder in getattr(owner, "__mro__", [owner]):
            if name in vars(holder):
                patch.delattr(holder, name)
        install()
    inputs = qkv()
    with attention_provider("native_math"), record() as calls:
        out = F.scaled_dot_product_attention(*inputs)
    uninstall()
    assert len(caught) == 1 and [call.provider for call in calls] == ["native_math"]
    assert reference.relative_error(out, reference.attention(*inputs)[0]) < 1e-5


def test_hopper_gets_the_portable_kernels_if_gluon_has_changed(monkeypatch):
    pytest.importorskip("triton")
    from attention_dispatch.kernels.ops import families

    for name in [
        name for name in sys.modules if re.match(r"attention_dispatch.*(hopper\.|gluon_names)", name)
    ]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("reinterpret", "_reinterpret"):
        monkeypatch.delattr(
            f"triton.experimental.gluon.language.shared_memory_descriptor.{name}", raising=False
        )
    with (
        mock.patch.object(families, "on_hopper", return_value=True),
        mock.patch.object(families, "named", families.named.__wrapped__),
        pytest.warns(RuntimeWarning, match="_reinterpret.*portable kernels"),
    ):
        assert families.best_for.__wrapped__(0) == families.named("portable")


def test_our_kernels_decline_if_their_runtime_cant_load():
    code = """
        import torch, triton.compiler, warnings
        del triton.compiler.ASTSource
        from attention_dispatch import attention_dispatch
        with warnings.catch_warnings(record=True) as caught:
            out = attention_dispatch(*torch.ones(3, 1, 2, 4, 8), provider="triton")
        print(out.mean().item(), *[one.message for one in caught])
    """
    pytest.importorskip("triton")
    assert re.match(r"1.0 provider 'triton' declined.*ASTSource", run_python(code))
