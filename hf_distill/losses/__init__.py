"""Loss functions of plain tensors. Each returns one value for each unit and reduces nothing else."""
