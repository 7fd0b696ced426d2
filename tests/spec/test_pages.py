import re

import pytest

import moespec
from moespec.spec import tables
from moespec.spec.registry import operators
from support.pages import PAGES, ROOT, assert_matches_example, worked_examples

NAMES = [op.name for op in operators()]
MARKDOWN = sorted(
    [*ROOT.glob("*.md"), *(p for d in ("spec", "docs", "examples") for p in (ROOT / d).rglob("*.md"))]
)


@pytest.mark.parametrize(
    "page", [PAGES.parent / "README.md", *sorted(PAGES.glob("*.md"))], ids=lambda p: p.stem
)
def test_generated_tables_are_current(page):
    assert page.read_text("utf-8") == tables.regenerated(page), "run `make spec`"


def test_a_changed_table_is_noticed(tmp_path):
    original = (PAGES / "Experts.md").read_text("utf-8")
    page = tmp_path / "Experts.md"
    page.write_text(original.replace("`Experts.C4`", "`Experts.C40`"), "utf-8")
    assert page.read_text("utf-8") != original
    assert tables.regenerated(page) == original


@pytest.mark.parametrize("op", operators(), ids=NAMES)
def test_page_is_whole(op):
    text = (PAGES / f"{op.name}.md").read_text("utf-8")
    sections = ["Signature", "Meaning", "Constraints", "Allowed rounding", "Example", "Other implementations"]
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == sections
    assert all(f"`{constraint.id}`" in text for constraint in op.constraints)
    places = re.findall(r"^\| (.*?) \|", text.partition("## Other implementations")[2], re.MULTILINE)
    others = {"Paddle", "Ascend", "`com.microsoft`", "ONNX", "vLLM", "SGLang", "DeepGEMM", "ggml"}
    assert others <= {name for each in places for name in each.split(", ")}


@pytest.mark.parametrize("op", NAMES)
def test_reference_gives_the_worked_examples(op):
    assert worked_examples(op)
    for inputs, attrs, outputs in worked_examples(op):
        for got, expected in zip(moespec.reference(op, inputs, attrs), outputs, strict=True):
            assert_matches_example(got, expected)


@pytest.mark.parametrize("op", [op.name for op in operators() if not op.is_distributed])
def test_kernel_gives_the_worked_examples(op):
    for [inputs], attrs, [expected] in worked_examples(op):
        session = moespec.session(moespec.make_model(op, inputs, attrs))
        assert_matches_example(moespec.run(session, inputs), expected)


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                link
            )
