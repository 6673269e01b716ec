task: farl_aligned_generalthought
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: generalthought
