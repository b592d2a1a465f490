"""Fine-tune BERT to name every emotion of a comment, and distil it into three layers.

accelerate launch recipes/multi_label.py
accelerate launch recipes/multi_label.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "google-bert/bert-base-uncased",
    "teacher_learning_rate": 5e-5,
    "teacher_epochs": 3,
    "student_layers": 3,
    "data": "google-research-datasets/go_emotions",
    "dataset_config": "simplified",
    "output_dir": "runs/multi_label",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
