"""Distil a sentence embedder into four layers. Any texts will do; pairs with scores only measure it.

accelerate launch recipes/embeddings.py
accelerate launch recipes/embeddings.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "sentence-transformers/all-MiniLM-L12-v2",
    "student_layers": 4,
    "data": "sentence-transformers/stsb",
    "output_dir": "runs/embeddings",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
