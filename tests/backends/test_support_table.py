import subprocess
import sys

from tests.paths import ROOT


def test_the_page_is_what_the_adapters_the_rules_and_the_results_say():
    # In its own process: an adapter that has loaded a library answers for that build of it.
    subprocess.run([sys.executable, ROOT / "scripts/support_table.py", "--check"], check=True)
