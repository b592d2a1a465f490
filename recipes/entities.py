"""Distil a named-entity recogniser into three layers.

accelerate launch recipes/entities.py
accelerate launch recipes/entities.py --data my_data --output_dir runs/mine

With `--student FacebookAI/roberta-base`, or any other family, the two tokenizers are aligned by characters.
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "dslim/bert-base-NER",
    "student_layers": 3,
    "data": "tomaarsen/conll2003",
    "output_dir": "runs/entities",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
