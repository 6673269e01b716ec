task: farl_aligned_computing
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: computing
