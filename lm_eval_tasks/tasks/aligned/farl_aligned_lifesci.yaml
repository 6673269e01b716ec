task: farl_aligned_lifesci
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: lifesci
