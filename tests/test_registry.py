from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attention_dispatch import (
    AttentionError,
    AttentionProvider,
    InvalidArguments,
    ProviderUnavailable,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    available_providers,
    bind,
    explain,
    register_provider,
    registry,
    set_default_provider,
)
from attention_dispatch.request import Result
from tests import reference
from tests.probes import Picky, Times, qkv, run_python


def test_available_providers(probes):
    usable = available_providers()
    assert usable[:2] == [AttentionProvider.AUTO, AttentionProvider.NATIVE]
    assert "times_2" in usable and "broken" not in usable


@pytest.mark.parametrize("name", [name for name in AttentionProvider if name not in ("triton", "fp8")])
def test_every_adapter_imports_without_its_library(name):
    provider = registry.load(name)
    assert provider.adapter is not None, provider.problem


def test_replacing_must_be_asked_for():
    register_provider("My-Kernel", Picky())
    assert explain(*qkv(), provider="my_kernel").provider == "native"
    with pytest.raises(InvalidArguments, match="replace=True"):
        register_provider("my_kernel", Times(2))
    register_provider("my_kernel", Times(2), replace=True)
    assert explain(*qkv(), provider="my_kernel").provider == "my_kernel"


@pytest.mark.parametrize(
    "name, adapter, message",
    [("_native_math", Picky(), "built-in"), ("a,b", Picky(), "can't name"), ("mine", print, "no decline")],
)
def test_bad_registrations(name, adapter, message):
    with pytest.raises(InvalidArguments, match=message):
        register_provider(name, adapter, replace=True)


def test_a_path_is_imported_on_first_use():
    register_provider("by_path", "attention_dispatch.backends.native_math")
    register_provider("absent", "attention_dispatch.backends.absent")
    assert explain(*qkv(), provider="absent,by_path").provider == "by_path"
    with pytest.raises(ProviderUnavailable, match="No module named"):
        explain(*qkv(), provider="absent")


def test_an_adapter_may_not_drop_the_lse():
    class Forgetful(Times):
        def run(self, request, options):
            return Result(request.query)

    register_provider("forgetful", Forgetful(1))
    with pytest.raises(AttentionError, match="decline return_lse"):
        attention_dispatch(*qkv(), provider="forgetful", return_lse=True)


def test_entry_points_and_a_broken_one(tmp_path):
    (tmp_path / "plug.py").write_text("from tests.probes import Times\nADAPTER = Times(2)\n")
    (tmp_path / "bad_plug.py").write_text("raise OSError('undefined symbol')\n")
    info = tmp_path / "plug-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[attention_dispatch.providers]\nmy-plug = plug:ADAPTER\nbad = bad_plug\n"
    )
    code = """
        import torch, attention_dispatch as ad
        one = torch.ones(1, 1)
        print(ad.attention_dispatch(one, one, one).item(), ad.explain(one, one, one).declined)
    """
    printed = run_python(code, path=[str(tmp_path)], ATTN_PROVIDER="bad,my_plug")
    assert printed.startswith("2.0") and "OSError: undefined symbol" in printed


def test_the_default_follows_a_replaced_provider():
    register_provider("my_kernel", Times(2))
    set_default_provider("my_kernel")
    inputs = qkv()
    before = attention_dispatch(*inputs)
    register_provider("my_kernel", Times(4), replace=True)
    assert attention_dispatch(*inputs).equal(2 * before)


def test_open_blocks_and_bound_functions_follow_a_replaced_provider():
    register_provider("my_kernel", Times(2))
    inputs = qkv()
    with attention_provider("my_kernel", gain=2.0):
        before, bound = attention_dispatch(*inputs), bind(attention_dispatch)
        with attention_provider("fp8,my_kernel,native"):
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(register_provider, "my_kernel", Times(8), replace=True).result()
            assert attention_dispatch(*inputs).equal(2 * before)
        assert attention_dispatch(*inputs).equal(4 * before)
    assert bound(*inputs).equal(4 * before)


@pytest.mark.parametrize(
    "unfit, reason", [(Picky(), "no option 'gain'"), ("absent_module", "No module named")]
)
def test_a_replacement_that_does_not_fit_an_open_block_declines_until_it_is_mended(unfit, reason):
    register_provider("my_kernel", Times(2))
    inputs = qkv()
    with attention_provider("my_kernel", gain=2.0, fallback="error"):
        before = attention_dispatch(*inputs)
        register_provider("my_kernel", unfit, replace=True)
        with pytest.raises(UnsupportedCall, match=reason):
            attention_dispatch(*inputs)
        register_provider("my_kernel", Times(4), replace=True)
        assert attention_dispatch(*inputs).equal(2 * before)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["outside", "inside", "by argument"])
def test_compiled_code_follows_a_replaced_provider(chosen):
    def attend(*inputs):
        if chosen == "inside":
            with attention_provider("my_kernel"):
                return attention_dispatch(*inputs)
        return attention_dispatch(*inputs, provider="my_kernel" if chosen == "by argument" else None)

    torch.compiler.reset()
    register_provider("my_kernel", Times(2))
    inputs, compiled = qkv(), torch.compile(attend, backend="eager", fullgraph=True)
    with attention_provider("my_kernel" if chosen == "outside" else "auto"):
        before = compiled(*inputs)
        register_provider("my_kernel", Times(4), replace=True)
        assert compiled(*inputs).equal(2 * before)


def test_a_plugin_is_not_asked_under_torch_func_and_a_short_lossy_call_stays_silent():
    plugin = Times(2)
    plugin.decline = lambda request, options: "unaligned" if request.query.data_ptr() % 16 else None
    register_provider("by_address", plugin)
    x = torch.randn(3, 1, 2, 8, 16)
    for chain in ("by_address,native_math", "fp8_emulated"):
        with attention_provider(chain, fallback="error"):
            out = torch.vmap(attention_dispatch)(x, x, x)
        assert reference.relative_error(out, reference.attention(x, x, x)[0]) < 1e-5
