"""`list`, each command's help, and the files that commands write."""

from pathlib import Path

import pytest

from attention_dispatch import register_provider, registry
from attention_dispatch.cli import COMMANDS, main
from attention_dispatch.utils.files import write_atomically
from tests.conformance import planted


def test_list_shows_versions_and_why_a_provider_is_unusable(monkeypatch, capsys):
    def version():
        raise ImportError("undefined symbol: _ZN3c10")

    broken, picky = planted.Planted(planted.exact), planted.Planted(planted.exact)
    broken.version, broken.INSTALL = version, "pip install broken"
    picky.decline = lambda request, options: "needs a TPU"
    monkeypatch.setattr(registry, "_registered", {})
    register_provider("broken", broken)
    register_provider("picky", picky)
    assert main(["list"]) == 0
    registry.forget()
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[3:]}
    assert list(rows) == registry.names()
    assert registry.load("native").version in rows["native"]
    assert rows["broken"].endswith("undefined symbol: _ZN3c10; run: pip install broken")
    assert rows["picky"].endswith("needs a TPU")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: attention-dispatch {command}" in capsys.readouterr().out


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "results.json"
    write_atomically(path, "old")

    def fill_the_disk(self, data):
        self.write_text("ne")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]
