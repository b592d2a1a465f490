"""The parts of the public data sets on which docs/benchmarks.md runs the recipes.

python -m benchmarks.subsets data subsets
"""

import argparse
from pathlib import Path

from datasets import Dataset, concatenate_datasets

from recipes.translation import as_exchange

ALL = 10**9
# name: (data set, for each split the one that it is drawn from, and the first and the last row after shuffling)
SUBSETS = {
    "entities": ("conll2003", ("train", 0, ALL), ("validation", 0, 1000), ("test", 0, ALL)),
    "question_answering": ("squad", ("train", 0, 2000), ("validation", 0, 200), ("validation", 200, 800)),
    "reranking": ("squad", ("train", 0, 1000), ("validation", 0, 60), ("validation", 200, 400)),
    "regression": ("stsb", ("train", 0, ALL), ("validation", 0, 1000), ("test", 0, ALL)),
    "multi_label": ("go_emotions", ("train", 0, 20_000), ("validation", 0, 2000), ("test", 0, ALL)),
    "masked_lm": ("wikitext2", ("train", 0, 2000), ("validation", 0, 100), ("test", 0, 400)),
    "embeddings": ("stsb", ("train", 0, ALL), ("validation", 0, ALL), ("test", 0, ALL)),
    "images": ("cifar10", ("train", 0, 200), ("test", 0, 100), ("test", 100, 300)),
    "few_labels": ("thucnews", ("train", 0, 1000), ("validation", 0, 1000), ("test", 0, 3000)),
    "zero_shot": ("sst2", ("train", 0, 6000), ("validation", 0, 300), ("test", 0, 600)),
    "few_reviews": ("sst2", ("train", 0, 3000), ("validation", 0, 300), ("test", 0, 600)),
    "causal_lm": ("wikitext2", ("train", 0, 1000), ("validation", 0, 60), ("test", 0, 200)),
    "translation": ("multi30k", ("train", 0, 8000), ("validation", 0, 200), ("test", 0, ALL)),
    "chat": ("squad", ("train", 0, 600), ("validation", 0, 30), ("validation", 200, 260)),
}
MORE_SENTENCES = {"multi30k": "en", "mrpc": "sentence1", "squad": "question", "go_emotions": "text"}
SENTENCES_OF_EACH = 6000
ARTICLES_HELD_OUT, MORE_QUESTIONS, PARAGRAPHS = 16, 6000, 250


def part(path: Path, start: int, end: int) -> Dataset:
    rows = Dataset.from_parquet(str(path)).shuffle(seed=0)
    return rows.select(range(start, min(end, len(rows))))


def with_more_sentences(splits: dict[str, Dataset], data: Path) -> Dataset:
    """Without labels, and without any that is scored later."""
    scored = {
        text for name in ("validation", "test") for row in splits[name] for text in (row["sentence1"], row["sentence2"])
    }
    found = (
        part(data / name / "train.parquet", 0, SENTENCES_OF_EACH)[column] for name, column in MORE_SENTENCES.items()
    )
    return concatenate_datasets(
        [splits["train"], Dataset.from_dict({"sentence1": [t for each in found for t in each if t not in scored]})]
    )


def with_more_questions(data: Path) -> dict[str, Dataset]:
    """Some articles of SQuAD's validation split are for scoring, and the others add to the few training questions."""
    train, pool = (part(data / "squad" / f"{split}.parquet", 0, ALL) for split in ("train", "validation"))
    held_out = set(pool.unique("title")[-ARTICLES_HELD_OUT:])
    scored, added = (pool.filter(lambda row, side=side: (row["title"] in held_out) == side) for side in (True, False))
    return {
        "train": concatenate_datasets([train, added.take(MORE_QUESTIONS)]),
        "validation": scored.take(200),
        "test": scored.skip(200).take(800),
    }


def as_chat(row: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    """A question, and its paragraph as a long answer."""
    turns = {"user": row["question"], "assistant": row["context"]}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def unsplit_tables(data: Path) -> dict[str, Dataset]:
    """For `benchmarks.commands`: many classes, pairs and long texts."""
    questions = Dataset.from_parquet(str(data / "squad" / "validation.parquet"))
    paragraphs = list(dict(zip(questions["context"], questions["title"])).items())[:PARAGRAPHS]
    return {
        "banking77": part(data / "banking77" / "train.parquet", 0, 1500).select_columns(["text", "label"]),
        "mrpc": part(data / "mrpc" / "train.parquet", 0, 600).select_columns(["sentence1", "sentence2", "label"]),
        "paragraphs": Dataset.from_list([{"text": text, "label": title} for text, title in paragraphs]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder for each data set, with a Parquet file for each split.")
    parser.add_argument("output_dir", type=Path)
    flags = parser.parse_args()
    for name, (source, *parts) in SUBSETS.items():
        found = [part(flags.data / source / f"{split}.parquet", start, end) for split, start, end in parts]
        if rewrite := {"chat": as_chat, "translation": as_exchange}.get(name):
            found = [each.map(rewrite, remove_columns=each.column_names) for each in found]
        splits = dict(zip(("train", "validation", "test"), found))
        if name == "embeddings":
            splits["train"] = with_more_sentences(splits, flags.data)
        if name in ("zero_shot", "few_reviews"):
            splits["train"] = splits["train"].remove_columns("label")
        for split, rows in splits.items():
            rows.to_parquet(flags.output_dir / name / f"{split}.parquet")
    for split, rows in with_more_questions(flags.data).items():
        rows.to_parquet(flags.output_dir / "more_questions" / f"{split}.parquet")
    for name, rows in unsplit_tables(flags.data).items():
        rows.to_csv(flags.output_dir / f"{name}.csv")


if __name__ == "__main__":
    main()
