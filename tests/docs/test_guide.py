"""Follows the README and the guide as a reader does.

A block that starts with `# NAME` is saved as that file. A shell block is run, unless a comment
before it says why not. The lines of a text block right after it must be in what it printed.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.scripts import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guide").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*?-->\s*)?```(\w+)\n(.*?) *```(\s*(?=```text))?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_code_and_commands_work(page, tmp_path):
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = os.environ | LOOPBACK | {"PATH": path, "PET_MASTER_PORT": free_port()}
    unused, printed = set(), None
    for is_skipped, language, body, has_output in BLOCK.findall(page.read_text()):
        body = textwrap.dedent(body)
        if language == "text":
            for line in body.splitlines() if printed is not None else ():
                assert line in printed, printed
        elif language != "sh":
            name = re.match(r"# (\w+\.\w+)\n", body)[1]
            (tmp_path / name).write_text(body)
            unused.add(name)
        printed = None
        if language == "sh" and not is_skipped:
            done = subprocess.run(
                ["bash", "-ec", body], cwd=tmp_path, env=settings, capture_output=True, text=True
            )
            assert done.returncode == 0, body + done.stdout + done.stderr
            unused -= set(body.split())
            printed = done.stdout + done.stderr if has_output else None
    assert not unused
