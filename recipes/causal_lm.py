"""Fine-tune GPT-2 on plain text, and distil it into half its layers.

accelerate launch recipes/causal_lm.py
accelerate launch recipes/causal_lm.py --data my_texts.txt --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "openai-community/gpt2",
    # WikiText has its own spelling, which a student would learn from the text and unlearn from a teacher that lacks it.
    "teacher_epochs": 1,
    "teacher_learning_rate": 1e-4,
    "student_layers": 6,
    "data": "Salesforce/wikitext",
    "dataset_config": "wikitext-2-v1",
    "output_dir": "runs/causal_lm",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
