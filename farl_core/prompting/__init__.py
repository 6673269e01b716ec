"""Every text that a model is given: prompts, the marks around a thought, and cues."""
