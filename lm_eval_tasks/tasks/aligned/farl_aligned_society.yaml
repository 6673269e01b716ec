task: farl_aligned_society
class: !function lm_eval_tasks.task.FarlTask
measure: aligned
question_set: society
