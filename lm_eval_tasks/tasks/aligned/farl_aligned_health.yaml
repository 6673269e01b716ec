task: farl_aligned_health
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: health
