# ZeRO stage 2: the student's gradients and optimizer are divided among the GPUs. It needs `pip install deepspeed`.
# accelerate launch --config_file configs/deepspeed.yaml --num_processes 4 recipes/bert_to_rbt3.py
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  gradient_accumulation_steps: auto
  gradient_clipping: auto
