"""Distil GPT-2 into half its layers, on plain text.

accelerate launch recipes/causal_lm.py
accelerate launch recipes/causal_lm.py --data my_texts.txt --output_dir runs/mine
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "openai-community/gpt2",
    "student_layers": 6,
    "data": "Salesforce/wikitext",
    "dataset_config": "wikitext-2-v1",
    "output_dir": "runs/causal_lm",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
