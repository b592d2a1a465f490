"""Distil BERT itself into three layers, as a start for fine-tuning on other tasks.

accelerate launch recipes/masked_lm.py
accelerate launch recipes/masked_lm.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "google-bert/bert-base-uncased",
    "student_layers": 3,
    "data": "Salesforce/wikitext",
    "dataset_config": "wikitext-2-v1",
    "output_dir": "runs/masked_lm",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
