"""Fine-tuning by distillation from the dense model."""
