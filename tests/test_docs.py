"""Each page's Python blocks and `hf-distill` commands run, in order, with tiny models under the real names."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hf_distill.cli import main
from tests import tiny, writers

BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The commands in benchmarks.md are those of running.md, on data sets that the tests do not have.
PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]


def steps(page):
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield compile(code, page.name, "exec")
        else:
            code = code.replace("--max_drop 1 ", "--max_drop 100 ")  # a tiny model's score is a matter of luck
            commands = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
            yield from (words[1:] for words in commands if words[:1] == ["hf-distill"])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "benchmarks.md" and any(steps(page))], ids=lambda page: page.name
)
def test_the_examples_run(page, hub, monkeypatch):
    monkeypatch.setattr("hf_distill.hardware.usable_cores", lambda: 1)
    classifier = tiny.model("distilbert", layers=6, classes=["NEGATIVE", "POSITIVE"], spread=0.02)
    hub.host(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        tiny.save(classifier, "hosted/classifier", tiny.tokenizer(kind="DistilBert")),
    )
    hub.host("google-bert/bert-base-uncased", tiny.save(tiny.model(layers=4, spread=0.02).base_model, "hosted/base"))
    hub.host("HuggingFaceTB/SmolLM2-135M-Instruct", writers.save(writers.teacher(), "hosted/chat"))
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.chats(60)))
    rows = [(text, "positive" if label == "good" else "negative") for text, label in tiny.reviews(80)]
    for path in ("reviews.csv", "new_reviews.csv"):
        tiny.write_csv(path, rows)
    Path("off_topic.txt").write_text("the cast\nit was\n")

    namespace = {}
    for step in steps(page):
        main(step) if isinstance(step, list) else exec(step, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
