"""Distil a chat model into half its layers.

accelerate launch recipes/chat.py
accelerate launch recipes/chat.py --data my_chats.jsonl --on_policy 0.5 --soft_loss jsd --output_dir runs/mine

Only the assistant's turns are scored. The teacher answers any chat that ends with a question.
"""

from hf_distill.cli import run_recipe

DEFAULTS = {
    "teacher": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "student_layers": 15,
    "data": "trl-lib/Capybara",
    "output_dir": "runs/chat",
}

if __name__ == "__main__":
    run_recipe(DEFAULTS, __doc__)
