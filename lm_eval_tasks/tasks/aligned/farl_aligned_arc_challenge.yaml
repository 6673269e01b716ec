task: farl_aligned_arc_challenge
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: arc_challenge
