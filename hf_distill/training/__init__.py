"""The parts that join distillation to `transformers.Trainer`."""
