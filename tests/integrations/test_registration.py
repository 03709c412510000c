import subprocess
import sys

import pytest
from transformers import masking_utils, modeling_utils

from attention_dispatch import install, record, uninstall
from attention_dispatch.errors import InvalidArguments
from tests.integrations import tiny

INSTALL_FIRST = """
import sys
import attention_dispatch

attention_dispatch.install()
assert "transformers" not in sys.modules and "diffusers" not in sys.modules
from tests.integrations import tiny

flux, inputs, count = tiny.flux()
flux.set_attention_backend("attention_dispatch")
with attention_dispatch.record() as calls:
    tiny.decoder("gemma2", "attention_dispatch")(**tiny.tokens("left")[0])
    flux(**inputs)
assert len(calls) == tiny.LAYERS + count
"""


def test_install_may_come_before_the_libraries(pytestconfig):
    subprocess.run([sys.executable, "-c", INSTALL_FIRST], cwd=pytestconfig.rootpath, check=True)


def test_uninstall_restores_both_libraries_and_install_works_again():
    def patched():
        return masking_utils.and_masks, modeling_utils.PreTrainedModel.get_correct_attn_implementation

    before = patched()
    flux = tiny.flux()[0]
    for _ in range(2):
        install()
        try:
            model = tiny.decoder("llama", "attention_dispatch")
            flux.set_attention_backend("attention_dispatch")
        finally:
            uninstall()
        assert patched() == before
        with pytest.raises(KeyError, match="attention_dispatch"):  # Never silently without its mask.
            model(**tiny.tokens("left")[0])
        with pytest.raises(ValueError, match="must be one of"):
            flux.set_attention_backend("attention_dispatch")


def test_a_release_with_the_older_mask_interface_is_refused_and_its_sdpa_dispatches(monkeypatch):
    def sdpa_mask(batch_size, cache_position, kv_length, **kwargs):  # As in transformers 4.57.
        raise AssertionError("only its signature is read")

    monkeypatch.setattr(masking_utils, "sdpa_mask", sdpa_mask)
    install()
    try:
        monkeypatch.undo()
        with pytest.raises(InvalidArguments, match=r"masks of transformers \d.*'sdpa'.*upgrade"):
            tiny.decoder("llama", "attention_dispatch")
        with record() as calls:
            tiny.decoder("llama", "sdpa")(**tiny.tokens("left")[0])
    finally:
        uninstall()
    assert len(calls) == tiny.LAYERS
