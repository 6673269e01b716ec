task: farl_aligned_chains
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: chains
