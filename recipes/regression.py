"""Distil a cross-encoder that scores the similarity of two sentences into half of its layers.

accelerate launch recipes/regression.py
accelerate launch recipes/regression.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "cross-encoder/stsb-distilroberta-base",
    "student_layers": 3,
    "data": "sentence-transformers/stsb",
    "output_dir": "runs/regression",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
