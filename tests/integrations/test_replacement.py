"""`install(replace=...)`, with the real libraries missing, and with small packages on disk in their place."""

import builtins
import importlib
import importlib.metadata
import importlib.util
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F

from attention_dispatch import (
    InvalidArguments,
    attention_provider,
    install,
    record,
    register_provider,
    registry,
    uninstall,
)
from attention_dispatch.cli import main
from attention_dispatch.integrations.replacement import parse
from attention_dispatch.request import Request
from tests import reference

DISTRIBUTIONS = {
    "flash_attn": "flash-attn",
    "flash_attn_interface": "flash-attn-3",
    "xformers": "xformers",
    "sageattention": "SageAttention",
}
# Its results are doubled, which shows that it ran.
FLASH = {
    "flash_attn/__init__.py": """
        __version__ = "2.7.4"
        from flash_attn.flash_attn_interface import flash_attn_func
    """,
    "flash_attn/flash_attn_interface.py": """
        import torch

        flash_attn_gpu, FACTOR = "extension", 2

        def flash_attn_func(q, k, v, softmax_scale=None, **others):
            weights = (torch.einsum("bqhd,bkhd->bhqk", q, k).float() * softmax_scale).softmax(-1)
            return FACTOR * torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(q.dtype)

        def import_late():
            import flash_attn.flash_attn_interface
            from flash_attn import layers
            from flash_attn.layers import rotary
            from . import bert_padding
            return flash_attn, layers, rotary, bert_padding
    """,
    "flash_attn/bert_padding.py": "",
    "flash_attn/layers/__init__.py": "",
    "flash_attn/layers/rotary.py": "import flash_attn; OWNER = flash_attn.__version__",
    "flash_attn-2.7.4.dist-info/METADATA": "Name: flash_attn\nVersion: 2.7.4\n",
    "flash_attn-2.7.4.dist-info/top_level.txt": "flash_attn\n",
}
FLASH_4 = {
    "flash_attn/cute/__init__.py": "from flash_attn.cute.interface import import_late",
    "flash_attn/cute/interface.py": """
        def import_late():
            import flash_attn.cute.utils as utils
            return utils
    """,
    "flash_attn/cute/utils.py": "",
}
# As xformers 0.0.35 finds its kernels.
XFORMERS = {
    "xformers/__init__.py": "",
    "xformers/ops.py": """
        import importlib.util

        KERNELS = "torch's"
        if importlib.util.find_spec("flash_attn"):
            import flash_attn.flash_attn_interface
            KERNELS = flash_attn.flash_attn_interface.flash_attn_gpu
    """,
}


def is_library(name):
    return name.partition(".")[0].removeprefix("_replaced_") in (*DISTRIBUTIONS, "own_plugin")


@pytest.fixture(autouse=True)
def on_disk(tmp_path, monkeypatch):
    """Call it to install packages. It leaves the process's imports as it found them."""
    if any(map(importlib.util.find_spec, DISTRIBUTIONS)):
        pytest.skip("needs the real libraries to be missing")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)

    registry.forget()
    yield write
    uninstall()
    registry.forget()
    for name in list(filter(is_library, sys.modules)):
        del sys.modules[name]


def ours(name):
    return importlib.import_module(f"attention_dispatch.drop_in.{name}")


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        (None, []),
        ("", []),
        (" ALL ", list(DISTRIBUTIONS)),
        ("xformers, Flash-Attn,", ["flash_attn", "xformers"]),
        (["sageattention", "xformers,sageattention"], ["xformers", "sageattention"]),
    ],
)
def test_names_as_people_type_them(typed, names):
    assert parse(typed) == names


@pytest.mark.parametrize(
    ("typed", "message"),
    [("all,xformer", "did you mean 'xformers'"), (True, "pass 'all'"), ([1], "pass 'all'")],
)
def test_a_bad_name_changes_nothing(typed, message):
    sdpa = F.scaled_dot_product_attention
    with pytest.raises(InvalidArguments, match=message):
        install(replace=typed)
    assert F.scaled_dot_product_attention is sdpa
    assert importlib.util.find_spec("xformers") is None


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_import_spec_and_metadata_agree_until_uninstall(name):
    install()
    assert importlib.util.find_spec(name) is None
    install(replace=name)
    install()
    assert [each for each in DISTRIBUTIONS if importlib.util.find_spec(each)] == [name]
    assert importlib.import_module(name) is ours(name)
    assert ours(name).__spec__.name == ours(name).__name__ == f"attention_dispatch.drop_in.{name}"
    version = "3.0.0" if name == "flash_attn_interface" else ours(name).__version__  # FA3's module has none.
    assert importlib.metadata.version(DISTRIBUTIONS[name]) == version
    assert not list(importlib.metadata.distributions(path=[]))

    uninstall()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version(DISTRIBUTIONS[name])


def test_each_import_name_has_its_distribution():
    install(replace="all")
    found = importlib.metadata.packages_distributions()
    assert [found[name] for name in DISTRIBUTIONS] == [
        ["flash_attn"], ["flash_attn_3"], ["xformers"], ["sageattention"]
    ]  # fmt: skip


@pytest.mark.parametrize(
    "name", ["flash_attn.flash_attn_interface", "flash_attn.bert_padding", "xformers.ops.fmha.attn_bias"]
)
def test_submodules_are_ours(name):
    install(replace="all")
    assert importlib.import_module(name) is ours(name)


@pytest.mark.parametrize(
    "statement",
    [
        "import flash_attn.ops.fused_dense",
        "from xformers.components.attention import ScaledDotProduct",
        "from xformers.ops import memory_efficient_attention, SwiGLU",
        "from xformers.ops.fmha.attn_bias import PagedBlockDiagonalPaddedKeysMask",
        "from sageattention import sageattn_blackwell",
    ],
)
def test_what_we_lack_says_why(statement):
    install(replace="all")
    with pytest.raises(ImportError, match="drop-in"):
        exec(statement, {})


def test_what_we_lack_can_be_probed():
    install(replace="all")
    assert importlib.util.find_spec("xformers.components") is None
    assert not hasattr(importlib.import_module("xformers.ops"), "SwiGLU")


def test_an_imported_library_steps_aside_and_comes_back(on_disk):
    on_disk(FLASH)
    real, rotary = (importlib.import_module(f"flash_attn{part}") for part in ("", ".layers.rotary"))
    finders, import_function = list(sys.meta_path), builtins.__import__
    install(replace="flash_attn")
    assert importlib.import_module("flash_attn") is ours("flash_attn")
    assert importlib.metadata.version("flash_attn") != "2.7.4"
    uninstall()
    assert importlib.import_module("flash_attn") is real
    assert importlib.import_module("flash_attn.layers.rotary") is rotary
    assert (real.__name__, importlib.metadata.version("flash_attn")) == ("flash_attn", "2.7.4")
    assert (sys.meta_path, builtins.__import__) == (finders, import_function)


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_provider_flash_runs_the_real_library_under_the_drop_in(
    on_disk, monkeypatch, imported_first, compiled
):
    on_disk(FLASH)
    monkeypatch.setattr(Request, "capability", property(lambda request: (9, 0)))
    if imported_first:
        importlib.import_module("flash_attn")
    install(replace="all")
    function = importlib.import_module("flash_attn").flash_attn_func
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="eager", fullgraph=True)
    q, k, v = torch.randn(3, 2, 9, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with attention_provider("flash", fallback="error"):
        out = function(q, k, v)
    expected = reference.attention(*(x.transpose(1, 2) for x in (q, k, v)))[0].transpose(1, 2)
    assert reference.relative_error(out, 2 * expected) < 0.02
    assert registry.load("flash").version == "2.7.4"
    assert importlib.import_module("flash_attn") is ours("flash_attn")


@pytest.mark.parametrize("imported_first", [False, True])
def test_the_real_librarys_late_imports_are_its_own(on_disk, imported_first):
    on_disk(FLASH)
    if imported_first:
        importlib.import_module("flash_attn")
    install(replace="all")
    import_late = registry.load("flash").adapter.module.import_late
    modules = import_late()
    assert not any("drop_in" in module.__file__ for module in modules)
    assert modules[2].OWNER == "2.7.4"
    assert import_late() == modules
    assert importlib.import_module("flash_attn.bert_padding") is ours("flash_attn.bert_padding")


def test_missing_libraries_are_listed_as_missing(capsys):
    install(replace="all")
    for name in DISTRIBUTIONS:
        importlib.import_module(name)
    for name in ("flash", "flash_varlen", "flash_3", "flash_4", "xformers", "sage", "sage_varlen"):
        assert "No module named" in registry.load(name).problem
    main(["list"])
    assert "pip install flash-attn --no-build-isolation" in capsys.readouterr().out


@pytest.mark.parametrize("files", [FLASH_4, FLASH | FLASH_4], ids=["alone", "beside FA2"])
@pytest.mark.parametrize("first", ["before install", "the adapter", "the program"])
def test_flash_attention_4_stays_real(on_disk, files, first):
    on_disk(files)
    if first == "before install":
        importlib.import_module("flash_attn.cute")
    install(replace="all")
    if first == "the adapter":
        assert registry.load("flash_4").problem is None
    program = {}
    exec("import flash_attn.cute; utils = flash_attn.cute.import_late()", program)
    assert program["flash_attn"] is ours("flash_attn")
    assert program["utils"].__name__ == "flash_attn.cute.utils"
    assert registry.load("flash_4").adapter.module is program["flash_attn"].cute
    uninstall()
    assert "cute" not in vars(ours("flash_attn"))


@pytest.mark.parametrize(("files", "kernels"), [(XFORMERS, "torch's"), (XFORMERS | FLASH, "extension")])
def test_a_real_xformers_never_builds_on_the_drop_in(on_disk, files, kernels):
    on_disk(files)
    install(replace="flash_attn")
    importlib.import_module("flash_attn")
    assert kernels == importlib.import_module("xformers.ops").KERNELS


def test_a_plugin_gets_the_real_library(on_disk):
    plugin = """
        from flash_attn import flash_attn_func

        def decline(request, options):
            return None

        def run(request, options):
            out = flash_attn_func(*(x.transpose(1, 2) for x in request.qkv), request.scale)
            return out.transpose(1, 2), None
    """
    on_disk({**FLASH, "own_plugin.py": plugin})
    install(replace="all")
    register_provider("own", "own_plugin")
    ones = torch.ones(1, 4, 2, 8)
    with attention_provider("own"), record() as calls:
        out = importlib.import_module("flash_attn").flash_attn_func(ones, ones, ones)
    assert [call.provider for call in calls] == ["own"]
    assert torch.equal(out, 2 * ones)


WAN = {
    "wan/__init__.py": "",
    "wan/modules/__init__.py": "",
    "wan/modules/attention.py": """
        import importlib.util
        import flash_attn_interface

        FLASH_ATTN_3_AVAILABLE = True
        if FLASH_ATTN_2_AVAILABLE := bool(importlib.util.find_spec("flash_attn")):
            import flash_attn

        def attend(*arguments):
            if FLASH_ATTN_3_AVAILABLE:
                return flash_attn_interface.flash_attn_varlen_func(*arguments)[0]
            return flash_attn.flash_attn_varlen_func(*arguments)
    """,
}


@pytest.fixture
def import_wan(on_disk):
    on_disk(WAN)
    yield lambda: importlib.import_module("wan.modules.attention")
    for name in ("wan", "wan.modules", "wan.modules.attention"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("replace", ["all", "flash_attn_interface"])
def test_wan_gets_the_whole_output(import_wan, replace):
    install(replace=replace)
    q, k, v = torch.randn(3, 4, 4, 8)  # With as many heads as tokens, one row would pass for the output.
    offsets = torch.tensor([0, 4], dtype=torch.int32)
    out = import_wan().attend(q, k, v, offsets, offsets, 4, 4)
    weights = (torch.einsum("qhd,khd->hqk", q.double(), k.double()) / 8**0.5).softmax(-1)
    assert out.shape == q.shape
    assert reference.relative_error(out, torch.einsum("hqk,khd->qhd", weights, v.double())) < 1e-5


def test_uninstall_gives_wan_its_own_switches_back(import_wan):
    install(replace="flash_attn_interface")
    attention = import_wan()
    uninstall()
    assert attention.FLASH_ATTN_3_AVAILABLE and not attention.FLASH_ATTN_2_AVAILABLE
    assert not hasattr(attention, "flash_attn")
