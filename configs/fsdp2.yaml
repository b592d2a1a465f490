# The student's weights, gradients and optimizer are divided among the GPUs.
# accelerate launch --config_file configs/fsdp2.yaml --num_processes 4 recipes/bert_to_rbt3.py
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # With this on, only the first process loads weights, and the others' teachers would be empty.
  fsdp_cpu_ram_efficient_loading: false
