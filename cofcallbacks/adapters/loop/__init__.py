"""A loop without a trainer: plain PyTorch, Fabric, Accelerate, or DeepSpeed's engine."""
