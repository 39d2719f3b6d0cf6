"""Extracts code blocks from the documentation, for the tests that execute them."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def extract_code_blocks(page_path, language="yaml"):
    markdown = (REPOSITORY_ROOT / page_path).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
