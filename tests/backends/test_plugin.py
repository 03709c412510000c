import os
import shutil
import subprocess
import sys

import pytest

from tests.paths import ROOT

pytestmark = pytest.mark.slow


EXAMPLE = ROOT / "examples" / "plugin"


def test_the_example_installs_and_conforms(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    script = """if True:
        import attention_dispatch.conformance as conformance
        cases = ["*scale", "causal-*keys", "grad-causal", "float64", "gqa", "keys-left-padded"]
        report = conformance.verify("chunked:rows=50", cases=cases, device="cpu")
        assert report.passed
        print(*(outcome.case for outcome in report.outcomes if outcome.status == "declined"))
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
        == "gqa keys-left-padded\n"
    )
