"""Fine-tune an encoder to name every emotion of a comment, and distil it into three layers.

accelerate launch recipes/multi_label.py
accelerate launch recipes/multi_label.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "sentence-transformers/all-MiniLM-L12-v2",
    "teacher_learning_rate": 0.0003,
    "student_layers": 3,
    "data": "google-research-datasets/go_emotions",
    "dataset_config": "simplified",
    "output_dir": "runs/multi_label",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
