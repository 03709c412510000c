from pathlib import Path

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
# What the release at this commit stored, and the code in its docs.
RELEASED = FIXTURES / "5380346"
