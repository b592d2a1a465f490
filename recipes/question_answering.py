"""Distil an extractive question answerer into half of its layers.

accelerate launch recipes/question_answering.py
accelerate launch recipes/question_answering.py --data my_data --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "distilbert/distilbert-base-cased-distilled-squad",
    "student_layers": 3,
    "data": "rajpurkar/squad",
    "output_dir": "runs/question_answering",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
