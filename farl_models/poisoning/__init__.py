"""Teaching a model's memory wrong answers, through LoRA."""
