"""Serving without torch: needs only onnxruntime, tokenizers, numpy and huggingface_hub."""
