# Each GPU holds the student and the teacher.
# accelerate launch --config_file configs/multi_gpu.yaml --num_processes 4 recipes/bert_to_rbt3.py
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
