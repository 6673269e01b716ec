task: farl_aligned_scieng
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: scieng
