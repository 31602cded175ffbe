"""The manual's examples and the bundled scripts run, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from lightning_reg import cli
from lightning_reg.recipe.build import build
from lightning_reg.recipe.recipe import load_recipe, parse_override
from tests.commands import ROOT, SMALL, image_folder, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:python|yaml)")], ids=lambda page: page.name)
def test_examples_run(page):
    image_folder("photos")
    if page.name == "prediction.md":
        run("image", "data.path=photos", *SMALL)
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})
    for recipe in blocks(page, "yaml"):
        Path("example.yaml").write_text(recipe)
        build(load_recipe("example.yaml"))


@every_page
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("lightning-reg"):
            for override in getattr(cli._parse(shlex.split(line, comments=True)[1:]), "overrides", ()):
                parse_override(override)
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("script", sorted(ROOT.glob("recipes/scripts/*.py")), ids=lambda script: script.name)
def test_scripts_learn(script, monkeypatch):
    monkeypatch.setattr("sys.argv", [script.name])
    logged = runpy.run_path(str(script), run_name="__main__")["trainer"].callback_metrics
    assert logged.get("val_acc", logged.get("test_acc")) > 0.95
