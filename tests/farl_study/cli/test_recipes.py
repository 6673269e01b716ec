import tomllib
from pathlib import Path

from typer.testing import CliRunner

from farl_study.cli import app

ROOT = Path(__file__).parents[3]


def test_it_writes_the_clones_files_and_keeps_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    (mine := tmp_path / "recipes/lora-one-gpu.yaml").write_text("mine")
    assert "Kept the existing" in CliRunner().invoke(app, ["recipes"]).output
    assert mine.read_text() == "mine"
    for name in ("accelerate_configs/fsdp2.yaml", "recipes/r1-distill-llama-8b.yaml"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def test_the_wheel_holds_them_where_the_command_looks():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    for name in ("accelerate_configs", "recipes"):
        assert included[name] == f"farl_trl/{name}"
