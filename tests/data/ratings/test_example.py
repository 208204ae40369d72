import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples/netflix.py"


def test_the_example_predicts_better_than_the_mean(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["netflix.py", "--generate", "10000", "--workers", "0"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    spread, rmse = (float(re.search(rf"{name}.*: (.*)", printed)[1]) for name in ("Spread", "RMSE"))
    assert rmse < 0.9 * spread
    assert "For a newcomer" in printed
