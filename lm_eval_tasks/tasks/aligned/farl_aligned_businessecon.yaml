task: farl_aligned_businessecon
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: businessecon
