task: farl_aligned_custom
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: custom
