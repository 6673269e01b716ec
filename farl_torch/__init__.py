"""Running a transformers model: what the lm-eval plugin and the trainers both need."""
