task: farl_aligned_gpqa
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: gpqa
