task: farl_aligned_humanities
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: humanities
