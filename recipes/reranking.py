"""Distil a reranker into half of its layers. Each question gets its paragraph and those that BM25 ranks next.

accelerate launch recipes/reranking.py
accelerate launch recipes/reranking.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "student_layers": 3,
    "data": "rajpurkar/squad",
    "output_dir": "runs/reranking",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
