import json

import pytest

from attention_dispatch import (
    InvalidArguments,
    UnknownProvider,
    attention_dispatch,
    attention_provider,
    explain,
    set_default_provider,
)
from attention_dispatch.scope import settings
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.state import state
from tests.probes import qkv, run_python


@pytest.fixture
def variables(monkeypatch, probes):
    """Sets variables, as for a process that has yet to read them."""
    saved = dict(vars(state))

    def restart(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        settings.environment.cache_clear()
        for name in ("settings", "default", "environment_chain", "tuning"):
            vars(state).pop(name, None)

    yield restart
    restart()
    vars(state).update(saved)


def chosen(**arguments):
    return explain(*qkv(), **arguments).provider


def test_precedence(variables):
    variables(ATTN_PROVIDER=" Times-2 ")
    assert chosen() == "times_2"
    set_default_provider("times_3")
    assert chosen() == "times_3"
    with attention_provider("times_4"):
        assert (chosen(), chosen(provider="times_5")) == ("times_4", "times_5")


def test_options_and_policy(variables):
    variables(ATTN_PROVIDER="times_2,times_3", ATTN_OPTIONS=" Min-Seq=9, mode=PLAIN,", ATTN_FALLBACK="ERROR")
    assert (chosen(), chosen(attention_kwargs={"min_seq": 0})) == ("native", "times_2")
    with attention_provider("times_2"):
        assert (chosen(), current().fallback) == ("times_2", "error")


@pytest.mark.parametrize("text, on", [("1", True), (" Yes", True), ("ON", True), ("off", False), ("", False)])
def test_checks(variables, text, on):
    variables(ATTN_CHECKS=text)
    assert current().checks is on


def test_finetrainers_variables_count_where_ours_are_empty(variables):
    variables(ATTN_PROVIDER=" ", FINETRAINERS_ATTN_PROVIDER="_native_math", FINETRAINERS_ATTN_CHECKS="1")
    assert (chosen(), current().checks) == ("native_math", True)
    variables(ATTN_PROVIDER="times_2", ATTN_CHECKS="0")
    assert (chosen(), current().checks) == ("times_2", False)


def test_variables_are_read_once(variables, monkeypatch):
    variables(ATTN_PROVIDER="times_2")
    chosen()
    monkeypatch.setenv("ATTN_PROVIDER", "times_3")
    assert chosen() == "times_2"


@pytest.mark.parametrize(
    "name, value, error, message",
    [
        ("ATTN_PROVIDER", "nativ", UnknownProvider, "ATTN_PROVIDER.*did you mean 'native'"),
        ("ATTN_CHECKS", "perhaps", InvalidArguments, "ATTN_CHECKS='perhaps'"),
        ("ATTN_FALLBACK", "loud", InvalidArguments, "ATTN_FALLBACK='loud'"),
        ("ATTN_OPTIONS", "min_seq", InvalidArguments, "ATTN_OPTIONS.*name=value"),
        ("ATTN_OPTIONS", "min_seq=3", InvalidArguments, "ATTN_OPTIONS.*no option 'min_seq'"),
    ],
)
def test_a_bad_value_raises_at_every_use(variables, name, value, error, message):
    variables(**{name: value})
    for _ in range(2):
        with pytest.raises(error, match=message):
            attention_dispatch(*qkv())


def test_sdpa_is_a_name_for_native():
    code = """
        import torch, attention_dispatch as ad
        from attention_dispatch.conformance import verify
        x = torch.ones(1, 1, 2, 8)
        chosen = [ad.explain(x, x, x).provider, ad.explain(x, x, x, provider="fp8, SDPA").provider]
        print(*chosen, ad.AttentionProvider("sdpa"), verify("sdpa", cases="one-key").outcomes[0].provider)
    """
    assert run_python(code, ATTN_PROVIDER="sdpa").split() == ["native"] * 4


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nx = torch.ones(1, 1, 2, 8)\n"
        "torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
    )
    code = """
        import os
        from attention_dispatch.cli import main
        from attention_dispatch.scope.state import state
        os.chdir(os.environ["HOME"])
        for words in (
            "verify --providers sdpa --cases one-key --jobs 0 --json=~/v.json",
            "bench --shape 1,1,8,8 --providers sdpa --device cpu --budget 0.001 --json=~/b.json",
            "bench --from=~/b.json --providers sdpa",
        ):
            assert main(words.split()) == 0
        del state.tuning
        assert state.tuning.path == state.settings.tuning_file and state.tuning.path.is_absolute()
    """
    # `tune` hands its process to the script.
    tune = ["tune", "--out=~/t.json", "--providers", "sdpa", "~/train.py"]
    run_python(f"from attention_dispatch.cli import main; main({tune})", HOME=str(tmp_path))
    run_python(code, HOME=str(tmp_path), ATTN_TUNING_FILE="~/t.json")
    assert {"t.json", "v.json", "b.json"} <= {path.name for path in tmp_path.iterdir()}
    assert not (tmp_path / "~").exists()
    measured = json.loads((tmp_path / "b.json").read_text())["measurements"]
    assert {one["contender"] for one in measured} == {"sdpa", "native"}  # The baseline keeps its name.
