"""`verify` finds faults with streams and CUDA graphs, and survives a broken capture."""

import pytest
import torch

from attention_dispatch import register_provider, registry
from attention_dispatch.conformance import verify
from tests.conformance import planted

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry.forget()


def outcome_of(fault, case):
    register_provider(fault, planted.named(fault), replace=True)
    (outcome,) = verify(fault, cases=case, device="cuda").outcomes
    return outcome


def test_a_sound_provider_passes():
    register_provider("sound", planted.sound)
    report = verify("sound", cases=["stream-*", "graph-*"], device="cuda")
    assert {outcome.status for outcome in report.outcomes} == {"right"}, report


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("launches_on_the_default_stream", "stream-plain"),
        ("forgets_to_join_the_default_stream", "stream-plain"),
        ("reads_the_mask_before_the_capture", "graph-dense"),
    ],
)
def test_finds_a_planted_fault(fault, case):
    assert outcome_of(fault, case.partition("-")[2]).status == "right"
    outcome = outcome_of(fault, case)
    assert outcome.status == "wrong" and outcome.reason.startswith("the output"), outcome


def test_a_broken_capture_costs_one_case():
    outcome = outcome_of("waits_for_the_gpu", "graph-plain")
    assert outcome.status == "wrong" and "captur" in outcome.reason, outcome
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    for case in ("dropout", "graph-plain"):
        assert outcome_of("sound", case).status == "right"
    torch.cuda.empty_cache()
