task: farl_aligned_mathlogic
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: mathlogic
