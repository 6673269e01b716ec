task: farl_disparate_arc_challenge
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: arc_challenge
