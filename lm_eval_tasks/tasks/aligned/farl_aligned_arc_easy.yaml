task: farl_aligned_arc_easy
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: arc_easy
