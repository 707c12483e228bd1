"""Every Python example in the README and the docs runs."""

import re
import shlex
import sys

import pytest

from support import ROOT, python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_and_prints_what_it_says(name, tmp_path, request):
    if re.search("from_hub|hf://", EXAMPLES[name]):
        request.getfixturevalue("hub")
    if sys.version_info < (3, 11) and re.search(r"\b(zarr|array_record)\.", EXAMPLES[name]):
        pytest.skip("its library needs Python 3.11")
    output = python(script(tmp_path, EXAMPLES[name]), cwd=tmp_path).stdout
    for promised in re.findall(r"(?m)^(?:\s*print\(.*\)  )?# (.*)$", EXAMPLES[name]):
        assert promised in output


COMMANDS = [
    command
    for page in PAGES
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())
    for command in re.findall(r"(?m)^mploader (.*)$", block)
]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_runs(command, tmp_path):
    assert python("-m", "mploader", *shlex.split(command, comments=True), cwd=tmp_path).stdout


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """MkDocs checks those of the pages in docs/, in scripts/lint."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
